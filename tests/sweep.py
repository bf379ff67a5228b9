"""ONNX's own node cases under every split of each input: `python -m tests.sweep [OP...]`.

Each dimension is split over 2 ranks with symbolic sizes, and over 3 ranks with static ones. Each
input also arrives once as a partial sum. The unrolled model runs with onnxruntime's optimizer on and
off. The reference is stock onnxruntime on the same model.
"""

import argparse
import faulthandler
import json
import tempfile
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from graphshard.format import ops
from graphshard.format.unroll import unroll_model
from graphshard.graph.program import Program
from graphshard.passes.context import Context
from graphshard.passes.finish import finish
from graphshard.passes.manager import PassManager
from graphshard.passes.pipeline import PASSES
from graphshard.plan.syntax import read_plan
from tests.harness import assert_same, run_stock

CACHE = (
    Path(__file__).parents[1]
    / ".cache"
    / f"node_cases_{onnx.__version__}_{onnxruntime.__version__}"
)
LEFT_OUT = "left_out.json"
MAX_ELEMENTS = 200_000
# Shards draw other numbers than the whole does, so only these cases' shapes are compared.
RANDOM = ("bernoulli", "multinomial", "randomnormal", "randomuniform", "training_dropout")
PARTIAL = "partial"
EMPTY, STATIC = "the tensor is empty", "onnxruntime refuses the model with that input variable"


@dataclass(frozen=True)
class Outcome:
    case: str
    op: str | None  # None where the case has several nodes
    operand: str  # the input's name in the op's schema
    split: int | str  # a dimension, or PARTIAL
    ranks: int
    gathered: bool = False
    error: str | None = None
    skipped: str | None = None  # why the run says nothing of the split


def _folder():
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE.parent) as scratch:
            _write_cases(folder := Path(scratch, "cases"))
            if not CACHE.exists():  # another worker may have been faster
                folder.rename(CACHE)
    return CACHE


@cache
def case_files():
    """The cases that stock onnxruntime runs, by op, each stored with its inputs as initializers."""
    found = defaultdict(list)
    for path in sorted(_folder().glob("*.onnx")):
        found[path.name.split(".")[0]].append(path)
    return dict(found)


def cases_left_out():
    """How many single-node cases have no file, by cause."""
    return Counter(json.loads((_folder() / LEFT_OUT).read_text(encoding="utf-8")))


def _write_cases(folder):
    from onnx.backend.test.case.node import collect_testcases

    folder.mkdir()
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    left_out = Counter()
    for case in cases:
        nodes = case.model.graph.node
        op = nodes[0].op_type if len(nodes) == 1 else "Expanded"
        if (cause := _store_inputs(case.model, case.data_sets[0][0])) is None:
            onnx.save(case.model, folder / f"{op}.{case.name}.onnx")
        elif op != "Expanded":
            left_out[cause] += 1
    (folder / LEFT_OUT).write_text(json.dumps(left_out), encoding="utf-8")


def _store_inputs(model, arrays):
    """Put a case's inputs into its model, or else say why the case is left out."""
    if any(a is None or isinstance(a, list) for a in arrays):
        return "an input is a sequence, or absent"
    feed = {
        value.name: numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else np.asarray(a)
        for value, a in zip(model.graph.input, arrays, strict=True)
    }
    if any(array.size > MAX_ELEMENTS for array in feed.values()):
        return f"an input has over {MAX_ELEMENTS:,} elements"
    try:
        _lower_until_it_runs(model, feed)
    except Exception:
        return "onnxruntime lacks the op, or cannot take or give one of its types"
    if model.graph.node[0].op_type == "Scan" and model.opset_import[0].version < 9:
        return "it is a Scan of opset 8"
    if not any(_splits(model, feed)):
        return "it has no numeric tensor to split"
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in feed.items())
    return None


def _lower_until_it_runs(model, feed):
    """ONNX writes cases at its newest opset, often where the op only gained types."""
    try:
        run_stock(model, feed)
    except Exception:
        model.ir_version = 13
        for entry in model.opset_import:
            entry.version = min(entry.version, 25)
        onnx.checker.check_model(model)
        run_stock(model, feed)


def read_case(path):
    """A case's model, its feed, and each way to split it: an input, a dimension and the ranks."""
    source = onnx.load(path)
    feed = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.graph.initializer}
    del source.graph.initializer[:]
    return source, feed, list(_splits(source, feed))


def is_random(path):
    return any(word in path.name for word in RANDOM)


def sweep(path, announce=lambda text: None):
    """The outcome of each split of one case."""
    op, case = path.name.split(".")[:2]
    source, feed, splits = read_case(path)

    def compared(outputs):
        return {n: np.array(a.shape) for n, a in outputs.items()} if is_random(path) else outputs

    for name, split, ranks in splits:
        announce(f"{case} {name} {split} over {ranks}")
        model, arrays, entry = variant(source, feed, name, split, ranks)
        fields = case, op if op != "Expanded" else None, _operand(source, name), split, ranks
        try:
            expected = compared(run_stock(model, arrays))
        except Exception:
            yield Outcome(*fields, skipped=STATIC)
            continue
        try:
            unrolled, gathered = _unroll(model, ranks, entry, name)
            for optimize in True, False:
                assert_same(compared(run_stock(unrolled, arrays, optimize)), expected)
        except Exception as error:
            yield Outcome(*fields, error=f"{type(error).__name__}: {' '.join(str(error).split())}")
        else:
            yield Outcome(*fields, gathered, skipped=None if feed[name].size else EMPTY)


def _splits(model, feed):
    for name in (value.name for value in model.graph.input if value.type.HasField("tensor_type")):
        array = feed[name]
        if array.dtype.kind not in "OU":
            yield from ((name, dim, ranks) for dim in range(array.ndim) for ranks in (2, 3))
        if array.dtype.name in ("float32", "int32", "int64") and np.isfinite(array).all():
            yield name, PARTIAL, 2


def _is_parameter(array):
    """Axes, shapes, scales and the like, which real models hold as constants."""
    return array.ndim <= 1 and array.size <= 8


def variant(source, feed, name, split, ranks):
    """The model, the feed and the plan's entry for one split."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graph, arrays = model.graph, dict(feed)
    for value in list(graph.input):
        array = feed[value.name]
        if value.name != name and _is_parameter(array):
            graph.initializer.append(numpy_helper.from_array(arrays.pop(value.name), value.name))
            graph.input.remove(value)
        elif ranks == 2 and split != PARTIAL and not _is_parameter(array):
            for dim, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=False):
                if size > 1:
                    dim.dim_param = f"n{size}"
    model.ir_version = max(model.ir_version, 4)
    if split != PARTIAL:
        spec = ",".join("x" if dim == split else "_" for dim in range(feed[name].ndim))
        return model, arrays, {name: spec}

    # Unequal parts, so that an op which takes a part for the whole cannot be right by luck.
    whole = arrays.pop(name)
    part = np.random.default_rng(0).integers(1, 5, whole.shape).astype(whole.dtype)
    part = np.where(whole < 0, -part, part)  # no overflow at the lowest integer
    arrays["parts"] = parts = np.stack([whole - part, part])
    (value,) = (value for value in graph.input if value.name == name)
    value.CopyFrom(
        helper.make_tensor_value_info("parts", value.type.tensor_type.elem_type, parts.shape)
    )
    if _opset(model) >= 13:
        graph.initializer.append(numpy_helper.from_array(np.array([0]), "parts_axis"))
        total = helper.make_node("ReduceSum", ["parts", "parts_axis"], [name], keepdims=0)
    else:
        total = helper.make_node("ReduceSum", ["parts"], [name], axes=[0], keepdims=0)
    graph.node.insert(0, total)
    return model, arrays, {"parts": "x,..."}


def _opset(model):
    if not any(not entry.domain for entry in model.opset_import):
        model.opset_import.add(version=18)
    return next(entry.version for entry in model.opset_import if not entry.domain)


def _operand(model, name):
    node = model.graph.node[0]
    if name not in node.input or node.domain:
        return name
    formals = onnx.defs.get_schema(node.op_type).inputs
    return formals[min(list(node.input).index(name), len(formals) - 1)].name


def _unroll(model, ranks, entry, name):
    program = Program(ir.serde.deserialize_model(onnx.load_from_string(model.SerializeToString())))
    manager = PassManager(PASSES, Context(program, read_plan({"x": ranks}, entry, None)))
    manager.run()
    proto, manifest = finish(manager)

    def shards(rank):
        whole = {
            w: program.graph.initializers[w.name].const_value.numpy() for w in manifest.weights
        }
        return [numpy_helper.from_array(w.spec.shard(a, rank), w.name) for w, a in whole.items()]

    completes = {"AllGather", "AllReduce"}
    gathered = bool(manifest.fallbacks) or any(
        node.op_type in completes and ops.metadata(node).get(ops.CARRIES) == name
        for node in ops.walk(proto.graph.node)
    )
    return unroll_model(proto, manifest.mesh, shards), gathered


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="op types, or Expanded for the multi-node cases")
    parser.add_argument("-k", default="", help="only cases whose name has this text")
    parser.add_argument("-v", action="store_true", help="name each split before it runs")
    options = parser.parse_args()
    faulthandler.enable()
    announce = (lambda text: print(text, flush=True)) if options.v else lambda text: None
    wrong = 0
    for op in options.ops or case_files():
        paths = [path for path in case_files().get(op, ()) if options.k in path.name]
        outcomes = [outcome for path in paths for outcome in sweep(path, announce)]
        skipped = sum(bool(outcome.skipped) for outcome in outcomes)
        outcomes = [outcome for outcome in outcomes if not outcome.skipped]
        failed = [outcome for outcome in outcomes if outcome.error]
        gathered = {f"{o.operand}:{o.split}" for o in outcomes if o.gathered and o.split != PARTIAL}
        kept = sum(not o.gathered and not o.error and o.split != PARTIAL for o in outcomes)
        print(f"{op}: {len(outcomes)} runs, {skipped} skipped, {len(failed)} wrong,", end=" ")
        print(f"{kept} with no gather; sometimes gathered:", *sorted(gathered), flush=True)
        for o in failed[:5]:
            print(f"  WRONG {o.case} {o.operand} {o.split} over {o.ranks}: {o.error[:400]}")
        wrong += len(failed)
    return int(wrong > 0)


if __name__ == "__main__":
    raise SystemExit(main())
