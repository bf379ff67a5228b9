"""One small language model, as each exporter would write it."""

import numpy as np

from tests.harness import assert_same, make_model, run_stock, shard

_TEXT = """g (int64[batch, 3] ids, float[10, 4] table, float[4] gain, float[4, 6] up, float[6] bias,
        float[6, 4] down) => (float[batch, 3, 10] logits) {
    rows = Gather(table, ids)
    normal = LayerNormalization(rows, gain)
    product = MatMul(normal, up)
    wide = Add(product, bias)
    active = Relu(wide)
    narrow = MatMul(active, down)
    summed = Add(rows, narrow)
    flipped = Transpose(table)
    logits = MatMul(summed, flipped)
}"""
_MODULES = ["embed", "h.0/norm", *["h.0/mlp/up"] * 2, "h.0/mlp/act", "h.0/mlp/down", "h.0"]
_MODULES += ["head", "head"]
_PATHS = {"table": "head.weight", "gain": "h.0.norm.weight", "bias": "h.0.mlp.up.bias"}
EXPORTERS = ("dynamo", "legacy")


def export(exporter):
    """The model and a feed. The Linear weights `up` and `down` are anonymous and transposed."""
    ids = np.arange(9).reshape(3, 3)
    model, feed = make_model(_TEXT, "table gain up bias down", {"ids": ids})
    graph = model.graph
    for weight in graph.initializer:
        weight.name = _PATHS.get(weight.name, weight.name)
    for node, module in zip(graph.node, _MODULES, strict=True):
        node.input[:] = [_PATHS.get(name, name) for name in node.input]
        if exporter == "legacy":
            node.name = f"/{module}/{node.op_type}"
        else:
            parts = module.split("/")
            scopes = [".".join(parts[:end]) for end in range(len(parts) + 1)]
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str([*scopes, "op"]))
    for name in ("up", "down") if exporter == "dynamo" else ():
        graph.value_info.add(name=name).metadata_props.add(
            key="pkg.onnxscript.optimizer.folded_from", value=f"['h.0.mlp.{name}.weight']"
        )
    return model, feed


def planned(mesh, *entries, exporter="dynamo", **options):
    """The model under a plan, once it has given the unsharded answer."""
    model, feed = export(exporter)
    sharded = shard(model, mesh, *entries, **options)
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed))
    return sharded
