"""Shard a small model, run it unrolled, and compare with stock onnxruntime."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import graphshard
from graphshard.format import ops
from graphshard.format.sharded import ShardedModel
from graphshard.format.unroll import add_prefix
from graphshard.sharding.size import evaluate, parse

TOLERANCES = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-4}


def make_model(text, weights=(), feed=None, sizes=None, opset=20):
    """A model and a feed from ONNX text. Inputs without a feed get seeded random floats.

    The inputs named in `weights` become initializers. `sizes` gives the symbolic dimensions.
    """
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>\n'
    model = onnx.parser.parse_model(text if "ir_version" in text else header + text)
    weights = weights.split() if isinstance(weights, str) else weights
    random, feed = np.random.default_rng(0), dict(feed or {})
    for value in list(model.graph.input):
        tensor = value.type.tensor_type
        if value.name not in feed:
            shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
            feed[value.name] = random.standard_normal(shape)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feed[value.name] = np.asarray(feed[value.name], dtype)
        if value.name in weights:
            weight = onnx.numpy_helper.from_array(feed.pop(value.name), value.name)
            model.graph.initializer.append(weight)
            model.graph.input.remove(value)
    return model, feed


def run_stock(model, feed, optimize=True):
    """The outputs by name of a model, or of the file at that path, in stock onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))


def assert_same(actual, expected, tolerance=None):
    """Floats agree within a fraction of the largest value, and all else exactly."""
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        got = actual[name]
        if not isinstance(want, np.ndarray):
            np.testing.assert_equal(got, want, err_msg=name)
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        if want.dtype.name in TOLERANCES:
            largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            limit = (tolerance or TOLERANCES[want.dtype.name]) * largest
            np.testing.assert_allclose(got, want, rtol=0, atol=limit, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)


@dataclass
class Sharded:
    """A rewritten model, and what it communicates, holds and computes."""

    model: ShardedModel
    warnings: list

    @property
    def nodes(self):
        return list(ops.walk(self.model.proto.graph.node))

    @property
    def collectives(self):
        """The op types of the communicating nodes, in order. The last gather counts."""
        return [n.op_type for n in self.nodes if n.domain == ops.DOMAIN and ops.communicates(n)]

    @property
    def fallbacks(self):
        return [fallback.op for fallback in self.model.manifest.fallbacks]

    def spec(self, name):
        """A value's spec as text, or None if it is replicated."""
        for graph in ops.graphs(self.model.proto.graph):
            for value in (*graph.input, *graph.value_info, *graph.output):
                if value.name == name:
                    return ops.metadata(value).get(ops.SPEC)
        raise KeyError(name)

    def weight_share(self):
        """The fullest rank's part of the weights."""
        manifest = self.model.manifest
        inline = sum(len(t.raw_data) for t in self.model.proto.graph.initializer)
        held = (sum(s.length for s in self.model.shards(r)) for r in range(manifest.mesh.size))
        return (max(held) + inline) / manifest.weight_bytes

    def flop_share(self, feed):
        """The busiest rank's part of the flops."""
        manifest = self.model.manifest
        sizes = {symbol: feed[name].shape[dim] for symbol, (name, dim) in manifest.symbols.items()}
        own = sum(parse(ops.metadata(node).get(ops.FLOPS, "0")) for node in self.nodes)
        places = map(manifest.mesh.coordinates, range(manifest.mesh.size))
        known = [sizes | {f"coordinate_{axis}": at for axis, at in p.items()} for p in places]
        return max(evaluate(own, k, 1) for k in known) / evaluate(manifest.flops, sizes, 1)

    def run_unrolled(self, feed, optimize=True):
        plain = self.model.path.with_name("plain.onnx")
        if not plain.exists():
            graphshard.unroll(self.model.path, plain)
        return run_stock(plain, feed, optimize)


def shard(model, mesh, *entries, **options):
    """Rewrite a model, or the file at that path, into a folder that lives as long as the result."""
    folder = tempfile.TemporaryDirectory()
    source, output = Path(folder.name, "in.onnx"), Path(folder.name, "out.onnx")
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, source)
    else:
        source = model
    result = graphshard.rewrite(source, output, mesh=mesh, shard=entries, **options)
    sharded = Sharded(ShardedModel.load(output), result.warnings)
    sharded.folder = folder
    return sharded


def check_on_ranks(problems, mesh):
    """Join models of one opset, each with its feed and plan entries, and run them on real ranks."""
    graph, feed, entries, expected = onnx.GraphProto(name="joined"), {}, [], {}
    for number, (model, arrays, own_entries) in enumerate(problems):
        prefix = f"part{number}_"
        part = ops.copy(model)
        add_prefix(part.graph, prefix, {"": ""})
        graph.MergeFrom(part.graph)
        feed |= {prefix + name: array for name, array in arrays.items()}
        entries += [prefix + entry for entry in own_entries]
        outputs = run_stock(model, arrays, optimize=False)
        expected |= {prefix + name: array for name, array in outputs.items()}
    part.graph.CopyFrom(graph)
    sharded = shard(part, mesh, *entries)
    with graphshard.Session(sharded.model.path, threads=1) as session:
        actual = session.run(list(expected), feed)
    assert_same(dict(zip(expected, actual, strict=True)), expected)
    return sharded


def check(text, mesh, *entries, weights=(), feed=None, sizes=None, opset=20, **options):
    """Require the unsharded answer from the model in `text` under a plan. Returns it sharded.

    `sizes` may be a list: one rewritten model then has to serve each.
    """
    cases = sizes if isinstance(sizes, list) else [sizes]
    made = [make_model(text, weights, feed, case, opset) for case in cases]
    model = made[0][0]
    sharded = shard(model, mesh, *entries, **options)
    for _, arrays in made:
        assert_same(sharded.run_unrolled(arrays), run_stock(model, arrays))
    return sharded
