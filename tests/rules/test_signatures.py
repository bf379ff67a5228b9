"""A node in a form that the rules were not written for runs whole, and is reported."""

import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import graphshard
from graphshard.graph.shapes.size_rules import SIZE_RULES
from graphshard.rules import signatures
from graphshard.rules.rule import RULES
from tests.autodiff.gradients import with_gradients
from tests.harness import assert_same, make_model, run_stock, shard


def one_node(node, opset=20, contrib=1, outputs="float[4, 4] y"):
    return make_model(f"""<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : {contrib}]>
        g (float[4, 4] x) => ({outputs}) {{ {node} }}""")


def reasons(model):
    return [fallback.reason for fallback in shard(model, "p=2", "x=p,_").model.manifest.fallbacks]


@pytest.mark.parametrize(
    ("node", "options", "novelty"),
    [
        ("y = com.microsoft.Gelu<over_rows = 1>(x)", {}, "with the attribute 'over_rows'"),
        ("y = com.microsoft.FastGelu(x, x, x)", {}, "with more than 2 inputs"),
        ("y, z = com.microsoft.QuickGelu(x)", {}, "with more than 1 outputs"),
        ("y = com.microsoft.Gelu(x)", {"contrib": 2}, "at opset 2"),
        ("y = Relu(x)", {"opset": 99}, "at opset 99"),
        ("y = Gemm(x, x)", {"opset": 29}, "at opset 29"),
    ],
)
def test_an_unfamiliar_node_falls_back(node, options, novelty):
    (reason,) = reasons(one_node(node, **options)[0])
    assert reason.endswith(f"{novelty} has no rule")


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ('y = com.microsoft.FastGelu(x, "", "")', 20),
        ("y = com.microsoft.Gelu<__note = 1>(x)", 20),
        ("y = Relu(x)", 29),
    ],
)
def test_a_familiar_node_does_not(node, opset):
    assert reasons(one_node(node, opset)[0]) == []


def test_an_attribute_that_onnxruntime_lets_through():
    model, feed = one_node("y = SimplifiedLayerNormalization<new = 1>(x, g)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(feed["x"][0], "g"))
    sharded = shard(model, "p=2", "x=p,_")
    assert sharded.fallbacks == ["SimplifiedLayerNormalization"]
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed))


def test_a_node_in_a_branch_is_checked_too():
    model, _ = one_node("""total = ReduceSum<keepdims = 0>(x) some = Cast<to = 9>(total)
        y = If(some) <then_branch = a () => (float[4, 4] t) { t = com.microsoft.Gelu<new = 1>(x) },
                      else_branch = b () => (float[4, 4] e) { e = Neg(x) }>""")
    assert reasons(model) == ["com.microsoft.Gelu with the attribute 'new' has no rule"]


def test_an_unfamiliar_node_has_no_gradient():
    with pytest.raises(graphshard.InputError, match="Gemm at opset 29"):
        with_gradients(one_node("y = Gemm(x, x)", opset=29)[0], ["x"])


def test_a_users_rule_holds_for_every_form():
    name = "com.microsoft.Gelu"
    graphshard.register_rule(name, "...->...")
    assert reasons(one_node(f"y = {name}<new = 1>(x)")[0]) == []


def test_the_signatures_are_those_of_the_installed_onnxruntime():
    """If this fails, check the op's rule against its new schema, and then extend the table."""
    schemas = {f"{s.domain}.{s.name}".lstrip("."): s for s in runtime.get_all_operator_schema()}
    unread = {"com.microsoft.MultiHeadAttention": 2}
    names = {name for name in {*RULES, *SIZE_RULES} if not onnx.defs.has(name)}
    assert names == signatures.RUNTIME_OPS.keys()
    for name, known in signatures.RUNTIME_OPS.items():
        schema = schemas[name]
        assert known.inputs + unread.get(name, 0) == len(schema.inputs), name
        assert known.outputs == len(schema.outputs), name
        assert set(known.attributes.split()) == set(schema.attributes), name
