import time

import onnx_ir as ir
import pytest

from graphshard import InputError
from graphshard.graph.torch_names import TorchNames
from graphshard.plan.names import Names
from tests.harness import check
from tests.plan.exports import EXPORTERS, planned


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "entries",
    [
        ["h.0.mlp.up.weight=x,_", "h.0.mlp.down.weight=_,x"],
        ["up=_,x", "down=x,_"],
        ["*.up.weight=colwise", "*.down.weight=rowwise"],
        ["h.0.mlp.up=colwise", "h.0.mlp.down=rowwise"],
        ["*.up*=colwise", "*.down*=rowwise"],
        ["h.*=colwise", "h.0.mlp.down=rowwise"],
        [" H.0.MLP.Up = ColWise ", "*.DOWN= ROWWISE"],
    ],
)
def test_spellings_of_a_megatron_pair(exporter, entries):
    sharded = planned("x=2", *entries, exporter=exporter)
    specs = [sharded.spec(name) for name in ("up", "h.0.mlp.up.bias", "down")]
    assert specs == ["[4, 6:x]", "[6:x]", "[6:x, 4]"]
    assert (sharded.collectives, sharded.warnings) == (["AllReduce"], [])


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    ("entry", "spec"),
    [
        ("embed=rowwise", "[10:x, 4]"),
        ("embed.weight=colwise", "[10, 4:x]"),
        ("embed.weight=x,_", "[10:x, 4]"),
        ("head=colwise", "[10:x, 4]"),
        ("head.weight=rowwise", "[10, 4:x]"),
    ],
)
def test_a_tied_weight_is_styled_as_the_named_module_uses_it(exporter, entry, spec):
    assert planned("x=2", entry, exporter=exporter).spec("head.weight") == spec


@pytest.mark.parametrize(
    ("inputs", "node", "colwise", "rowwise"),
    [
        ("float[3, 4] a, float[4, 6] w", "Gemm(a, w)", "[4, 6:x]", "[4:x, 6]"),
        ("float[3, 4] a, float[6, 4] w", "Gemm<transB=1>(a, w)", "[6:x, 4]", "[6, 4:x]"),
        ("float[1, 4, 5] a, float[6, 4, 3] w", "Conv(a, w)", "[6:x, 4, 3]", "[6, 4:x, 3]"),
        ("float[1, 4, 5] a, float[4, 6, 3] w", "ConvTranspose(a, w)", "[4, 6:x, 3]", "[4:x, 6, 3]"),
    ],
)
def test_styles_follow_the_layer_not_the_storage(inputs, node, colwise, rowwise):
    text = f"g ({inputs}) => (float[] y) {{ y = {node} }}"
    assert check(text, "x=2", "w=colwise", weights="w").spec("w") == colwise
    assert check(text, "x=2", "w=rowwise", weights="w").spec("w") == rowwise


@pytest.mark.parametrize(("mesh", "axis"), [("dp=2,model=2", "model"), ("x=1,tp=2", "tp")])
def test_the_axis_of_a_style(mesh, axis):
    assert planned(mesh, "*.down=colwise").spec("down") == f"[6, 4:{axis}]"


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_module_with_dimensions_is_its_output_and_can_gather(exporter):
    sharded = planned("x=3", "embed=_,x,_", "h.*=_,_,_", exporter=exporter)
    assert sharded.spec("narrow") == "[batch, 3:x, 4]"
    assert sharded.spec("summed") is None
    assert sharded.collectives == ["AllGather"]


def test_replicate_keeps_a_whole_module_from_a_strategy():
    assert planned("tp=2").spec("up") == "[4, 6:tp]"
    sharded = planned("tp=2", "h.0.mlp=replicate")
    assert {weight.name for weight in sharded.model.manifest.weights} == {"head.weight"}


def test_a_question_mark_skips_what_does_not_fit():
    sharded = planned("x=2", "h.*.weight=x,_?")
    assert sharded.spec("up") == "[4, 6:x]"
    assert sharded.warnings == [
        "skipped h.*.weight=x,_? for 'h.0.norm.weight', which has shape [4]"
    ]


def test_an_exact_name_settles_what_globs_dispute():
    sharded = planned("x=2", "*up.weight=colwise", "*up.w*=rowwise", "up=_,x")
    assert sharded.spec("up") == "[4, 6:x]"


def test_entries_that_clash_across_a_node_give_a_reshard():
    sharded = planned("x=2", "*.up=colwise", "h.0.mlp.act=x,_,_")
    assert "AllToAll" in sharded.collectives


@pytest.mark.parametrize(
    ("mesh", "entries", "message"),
    [
        ("x=2", ["h.0.mlp.op.weight=x,_"], "matches no value.*near names are 'h.0.mlp.up.weight'"),
        ("x=2", ["*.donw.weight=x,_"], "matches no value.*'h.0.mlp.down.weight'"),
        ("x=2", ["$$$$=x"], "graphshard inspect"),
        ("x=2", ["a" * 2000 + "=x"], "over 1,024 characters"),
        ("x=2", ["h.0.mlp.up.weight=x"], r"does not fit 'h.0.mlp.up.weight'.*shape \[6, 4\]"),
        ("x=2", ["h.0=x,_"], r"'summed' of 'h.0'.*shape \[batch, 3, 4\]"),
        ("x=2", ["ids=y,_"], "ids=y,_: mesh x=2 has no axis 'y'"),
        ("x=2", ["ids=x,x"], "used twice"),
        ("x=2", ["ids=x,,_"], "bad spec"),
        ("x=2", ["ids"], "write NAME=SPEC"),
        ("x=2", ["ids=colwise"], "no linear, embedding or convolution layer"),
        ("x=2", ["h.0.mlp=colwise"], "no linear, embedding or convolution layer"),
        ("x=2", ["*.norm=rowwise"], "no linear, embedding or convolution layer"),
        ("x=2,y=2", ["up=colwise"], "could mean x or y"),
        ("dp=2", ["up=colwise"], "no axis of its own"),
        ("x=2", ["embed=colwise", "head=colwise"], "embed=colwise and head=colwise disagree"),
        ("x=2", ["*up=colwise", "*up.w*=rowwise"], r"\*up=colwise and \*up.w\*=rowwise disagree"),
        (None, ["up=colwise"], "has no mesh"),
    ],
)
def test_bad_entries(mesh, entries, message):
    with pytest.raises(InputError, match=message):
        planned(mesh, *entries)


def test_members_of_a_sequential_in_a_legacy_export():
    node = ir.node("Relu", [], name="/body/body.1/body.1.0/act/Relu")
    graph = ir.Graph([], node.outputs, nodes=[node])
    assert list(TorchNames.of(graph).modules) == ["body", "body.1", "body.1.0", "body.1.0.act"]


def test_a_quantizers_node_is_outside_the_module_that_it_is_named_after():
    made = ir.node("Relu", [], name="/a/Relu", outputs=[ir.Value(name="y")])
    quantized = ir.node("DynamicQuantizeLinear", made.outputs, name="/a/Relu_output_0_Quantize")
    used = ir.node("MatMulInteger", quantized.outputs, name="/b/MatMul_quant")
    graph = ir.Graph([], used.outputs, nodes=[made, quantized, used])
    assert TorchNames.of(graph).modules["a"].results == ["y"]


def test_near_names_come_quickly_among_many():
    everything = [f"model.layers.{n}.mlp.proj_{k}.weight" for n in range(300) for k in range(100)]
    names, start = Names(ir.Graph([], [], nodes=[]), everything), time.process_time()
    with pytest.raises(InputError, match=r"are 'model\.layers\.217\.mlp\.proj_43\.weight'"):
        names.match("model.layer.217.mlp.proj_43.weight")
    assert time.process_time() - start < 2
