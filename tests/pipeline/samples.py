"""Small models for pipelines, and plans with a [stage] table."""

import json

import numpy as np

from graphshard.format import ops
from graphshard.format.stages import stages_of
from tests.harness import assert_same, make_model, run_stock, shard


def blocks(count=4, rows=5):
    """Residual blocks of equal size, which all read one mask."""
    weights = "".join(f", float[16, 64] up{at}, float[64, 16] down{at}" for at in range(count))
    body = "".join(
        f"""wide{at} = MatMul(h{at}, up{at})  active{at} = Tanh(wide{at})
        narrow{at} = MatMul(active{at}, down{at})  kept{at} = Mul(narrow{at}, mask)
        h{at + 1} = Add(h{at}, kept{at})
        """
        for at in range(count)
    )
    text = f"""g (float[batch, 16] h0, bool[batch, 1] seen{weights}) => (float[batch, 16] h{count})
    {{ mask = Cast<to = 1>(seen)  {body} }}"""
    names = [f"{kind}{at}" for at in range(count) for kind in ("up", "down")]
    model, feed = make_model(text, names, {"seen": np.arange(rows)[:, None] % 3}, {"batch": rows})
    for weight in model.graph.initializer:
        weight.raw_data = (np.frombuffer(weight.raw_data, "f") / 8).tobytes()
    return model, feed


def plan_file(folder, table):
    path = folder / "plan.toml"
    lines = (f"{json.dumps(name)} = {json.dumps(stage)}" for name, stage in table.items())
    path.write_text("\n".join(["[stage]", *lines]))
    return path


def staged(folder, model, feed, mesh, table, *entries):
    """The model under a table of stages, once it has given the unsharded answer."""
    sharded = shard(model, mesh, *entries, plan=plan_file(folder, table))
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed, optimize=False))
    return sharded


def stages(sharded):
    """The stages that make each value of the main graph."""
    nodes = sharded.model.proto.graph.node
    return {name: stages_of(node) for node in nodes for name in node.output}


def sent(sharded):
    """The stages that each value is sent to."""
    receivers = (node for node in sharded.nodes if node.op_type == "Recv")
    return {ops.metadata(node)[ops.CARRIES]: stages_of(node) for node in receivers}


def held(sharded, rank):
    return {shard.weight.name for shard in sharded.model.shards(rank)}
