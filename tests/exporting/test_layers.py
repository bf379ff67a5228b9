"""Every layer and loss of torch.nn, exported for training, against torch.

`compare` runs a group's cases as one module, in this process. It holds the outputs of both modes,
the gradients and the updated buffers to torch's.
"""

import pytest

import graphshard

torch = pytest.importorskip("torch")
from graphshard.exporting.call import module_call  # noqa: E402
from graphshard.exporting.check import compare  # noqa: E402
from graphshard.exporting.trace import trace  # noqa: E402
from tests.exporting.layers import GROUPS, IDS, ROWS, TIES, Case, Together  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.full

# They export, and training names the op that has no gradient.
NO_GRADIENT = {"Fold"}
# `export` refuses these, with these words.
REFUSED = {
    "Embedding(max_norm)": (Case(nn.Embedding(6, 4, max_norm=1.0), fixed=[IDS]), "also trained"),
    "AvgPool2d(divisor_override, ceil_mode)": (
        Case(nn.AvgPool2d(2, ceil_mode=True, divisor_override=3), (2, 3, 3)),
        "divisor_override",
    ),
    "cdist": (Case(torch.cdist, ROWS, ROWS), "_cdist_forward"),
    "norm(3) of zeros": (Case(lambda x: x.norm(3, 1), TIES), "the gradient of 'case.inputs.0'"),
}
SKIPPED = {
    "no layers": "Container DataParallel Module ModuleDict ModuleList ParameterDict ParameterList "
    "RNNBase RNNCellBase Sequential",
    "parts of Transformer": "TransformerDecoder TransformerDecoderLayer TransformerEncoder",
    "deprecated": "CrossMapLRN2d NLLLoss2d",
    "torch cannot export them": "AdaptiveLogSoftmaxWithLoss CTCLoss "
    "FractionalMaxPool2d FractionalMaxPool3d",
}


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_trains_as_in_torch(group):
    call = module_call(Together(GROUPS[group]), [torch.ones(3)], None)
    differences, blocked = compare(trace(call, opset=20, training=True, check=False), call)
    assert differences == []
    assert {name.split(".")[0] for name in blocked} == NO_GRADIENT.intersection(GROUPS[group])


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name, tmp_path):
    case, words = REFUSED[name]
    with pytest.raises(graphshard.InputError, match=words):
        graphshard.export(Together({"case": case}), tmp_path / "m.onnx", IDS, training=True)
    assert not list(tmp_path.iterdir())


def test_no_layer_is_left_out():
    layers = {k for k, v in vars(nn).items() if isinstance(v, type) and issubclass(v, nn.Module)}
    swept = {name.split("-")[0] for cases in GROUPS.values() for name in cases}
    # A lazy layer turns into its plain kind at its first call.
    left = {name for name in layers - swept if not name.startswith("Lazy")}
    assert left == {name for names in SKIPPED.values() for name in names.split()}
