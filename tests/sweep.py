"""ONNX's own node cases under every split of each input: `python -m tests.sweep [OP...]`.

Each dimension is split over 2 ranks with symbolic sizes, and over 3 ranks with static ones. Each
input also arrives once as a partial sum. The reference is stock onnxruntime on the same model.
"""

import argparse
import faulthandler
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from graphshard.api.rewrite import run_passes
from graphshard.format import ops
from graphshard.format.unroll import unroll_model
from graphshard.graph.program import Program
from graphshard.passes.context import Job
from graphshard.passes.finish import finish
from graphshard.plan.syntax import read_plan
from tests.harness import assert_same, run_stock

CACHE = Path(__file__).parents[1] / ".cache" / f"node_cases_{onnx.__version__}"
MAX_ELEMENTS = 200_000
# Shards draw other numbers than the whole does, so only these cases' shapes are compared.
RANDOM = ("bernoulli", "multinomial", "randomnormal", "randomuniform", "training_dropout")
PARTIAL = "partial"


@dataclass(frozen=True)
class Outcome:
    case: str
    op: str | None  # None where the case has several nodes
    operand: str  # the input's name in the op's schema
    split: int | str  # a dimension, or PARTIAL
    ranks: int
    gathered: bool = False
    error: str | None = None


@cache
def case_files():
    """The cases that stock onnxruntime runs, by op, each stored with its inputs as initializers."""
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE.parent) as scratch:
            _write_cases(folder := Path(scratch, "cases"))
            if not CACHE.exists():  # another worker may have been faster
                folder.rename(CACHE)
    found = defaultdict(list)
    for path in sorted(CACHE.iterdir()):
        found[path.name.split(".")[0]].append(path)
    return dict(found)


def _write_cases(folder):
    from onnx.backend.test.case.node import collect_testcases

    folder.mkdir()
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        model, arrays = case.model, case.data_sets[0][0]
        names = [value.name for value in model.graph.input]
        try:
            tensors = [
                a if isinstance(a, onnx.TensorProto) else numpy_helper.from_array(np.asarray(a))
                for a in arrays
            ]
            feed = dict(zip(names, map(numpy_helper.to_array, tensors), strict=True))
            if any(isinstance(a, list) for a in arrays) or any(
                a.size > MAX_ELEMENTS for a in feed.values()
            ):
                continue
            _lower_until_it_runs(model, feed)
            if model.graph.node[0].op_type == "Scan" and model.opset_import[0].version < 9:
                continue  # refused, with a message
        except Exception:  # onnxruntime lacks the opset, the op or the type
            continue
        model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in feed.items())
        nodes = model.graph.node
        op = nodes[0].op_type if len(nodes) == 1 else "Expanded"
        onnx.save(model, folder / f"{op}.{case.name}.onnx")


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


def sweep(path, announce=lambda text: None):
    """The outcome of each split of one case."""
    source = onnx.load(path)
    op, case = path.name.split(".")[:2]
    feed = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.graph.initializer}
    del source.graph.initializer[:]
    tensors = [value.name for value in source.graph.input if value.type.HasField("tensor_type")]
    for name, split, ranks in _splits({name: feed[name] for name in tensors}):
        announce(f"{case} {name} {split} over {ranks}")
        model, arrays, entry = _variant(source, feed, name, split, symbolic=ranks == 2)
        fields = case, op if op != "Expanded" else None, _operand(source, name), split, ranks
        try:
            expected = run_stock(model, arrays)
        except Exception:  # onnxruntime itself needs this input's sizes static
            continue
        try:
            actual, gathered = _run_sharded(model, arrays, ranks, entry, name)
            if any(word in case for word in RANDOM):
                actual, expected = (
                    {n: np.array(a.shape) for n, a in o.items()} for o in (actual, expected)
                )
            assert_same(actual, expected)
        except Exception as error:
            yield Outcome(*fields, error=f"{type(error).__name__}: {' '.join(str(error).split())}")
        else:
            yield Outcome(*fields, gathered)


def _splits(feed):
    for name, array in feed.items():
        if array.dtype.kind not in "OU":
            yield from ((name, dim, ranks) for dim in range(array.ndim) for ranks in (2, 3))
        if array.dtype.name in ("float32", "int32", "int64") and np.isfinite(array).all():
            yield name, PARTIAL, 2


def _is_parameter(array):
    """Axes, shapes, scales and the like, which real models hold as constants."""
    return array.ndim <= 1 and array.size <= 8


def _variant(source, feed, name, split, symbolic):
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graph, arrays = model.graph, dict(feed)
    for value in list(graph.input):
        array = feed[value.name]
        if value.name != name and _is_parameter(array):
            graph.initializer.append(numpy_helper.from_array(arrays.pop(value.name), value.name))
            graph.input.remove(value)
        elif symbolic and split != PARTIAL and not _is_parameter(array):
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


def _run_sharded(model, arrays, ranks, entry, name):
    program = Program(ir.serde.deserialize_model(onnx.load_from_string(model.SerializeToString())))
    job = Job(program, read_plan({"x": ranks}, entry, None))
    run_passes(job)
    proto, manifest = finish(job)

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
    return run_stock(unroll_model(proto, manifest.mesh, shards), arrays), gathered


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
        failed = [outcome for outcome in outcomes if outcome.error]
        gathered = {f"{o.operand}:{o.split}" for o in outcomes if o.gathered and o.split != PARTIAL}
        kept = sum(not o.gathered and not o.error and o.split != PARTIAL for o in outcomes)
        print(f"{op}: {len(outcomes)} runs, {len(failed)} wrong, {kept} with no gather;", end=" ")
        print("sometimes gathered:", *sorted(gathered), flush=True)
        for o in failed[:5]:
            print(f"  WRONG {o.case} {o.operand} {o.split} over {o.ranks}: {o.error[:400]}")
        wrong += len(failed)
    return int(wrong > 0)


if __name__ == "__main__":
    raise SystemExit(main())
