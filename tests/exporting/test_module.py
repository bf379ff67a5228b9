"""`export` of a module keeps what torch's exporter, left alone, would damage."""

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format import ops
from tests.harness import assert_same, run_stock

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.full


class Fragile(nn.Module):
    """A small tied table, equal norms, a zero bias, an unused layer, and a norm after a Conv."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 4)
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)
        self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, momentum=0.25)
        self.gain = nn.Parameter(torch.ones(()))
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.table.weight
        nn.init.zeros_(self.conv.bias)

    def forward(self, ids, rate=0.25):
        x = self.second(self.first(self.table(ids)) * self.gain)
        normed = self.norm(self.conv(x.transpose(1, 2))).transpose(1, 2)
        x, rate = normed[:, None], rate if self.training else 0.0
        x = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=rate)[:, 0]
        return {"logits": self.head(nn.functional.dropout(x, 0.5, self.training)), "normed": normed}


KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
IDS = np.random.default_rng(0).integers(0, 11, (5, 7))


def weights_of(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def test_every_parameter_name_and_tie_is_kept(tmp_path):
    module, path = Fragile(), tmp_path / "my model é.onnx"
    result = graphshard.export(module, path, [IDS[:1, :3]])
    assert module.training
    assert (result.inputs, result.outputs) == (["ids"], ["logits", "normed"])
    onnx.checker.check_model(path, full_check=True)
    weights = weights_of(path)
    for name, parameter in module.named_parameters():
        np.testing.assert_array_equal(weights[name], parameter.detach().numpy())
    assert [name for name, array in weights.items() if array.size == 44] == ["table.weight"]
    notes = {value.name: ops.metadata(value) for value in onnx.load(path).graph.value_info}
    assert notes["table.weight"]["graphshard.tied"] == "head.weight"
    assert [notes[name][KIND] for name in ("gain", "norm.running_var")] == ["PARAMETER", "BUFFER"]
    read = {name for node in onnx.load(path).graph.node for name in node.input}
    assert dict(module.named_parameters()).keys() - read == {"unused.weight", "unused.bias"}
    expected = {name: y.detach().numpy() for name, y in module.eval()(torch.tensor(IDS)).items()}
    assert_same(run_stock(path, {"ids": IDS}), expected)
    assert b"test_module.py" not in path.read_bytes()
    assert b"graphshard.training" not in path.read_bytes()


def test_layers_that_train_are_marked(tmp_path):
    module, path = Fragile().eval(), tmp_path / "model.onnx"
    graphshard.export(module, path, {"ids": IDS[:2, :3], "rate": 0.125}, training=True)
    assert not module.training
    assert module.norm.num_batches_tracked == 0
    onnx.checker.check_model(path, full_check=True)
    weights, nodes = weights_of(path), onnx.load(path).graph.node
    dropouts = [[weights[x].item() for x in n.input[1:]] for n in nodes if n.op_type == "Dropout"]
    assert dropouts == [[0.125, False], [0.5, False]]
    marked = [node.op_type for node in nodes if ops.metadata(node).get("graphshard.training")]
    assert marked == ["BatchNormalization", "Dropout", "Dropout"]
    (norm,) = (node for node in nodes if node.op_type == "BatchNormalization")
    assert norm.input[1:] == ["norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"]
    assert onnx.helper.get_node_attr_value(norm, "momentum") == 0.75
    expected = {name: y.detach().numpy() for name, y in module(torch.tensor(IDS)).items()}
    assert_same(run_stock(path, {"ids": IDS}), expected)


def test_large_weights_lie_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("graphshard.exporting.EXTERNAL_BYTES", 0)
    module, x = nn.Linear(32, 32), torch.randn(3, 6, 32)
    graphshard.export(module, tmp_path / "m.onnx", x[:2, :4], dims={"input": {0: "b", 1: "s"}})
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    found = run_stock(tmp_path / "m.onnx", {"input": x.numpy()})
    assert_same(found, {"output": module(x).detach().numpy()})


@pytest.mark.parametrize(
    ("source", "inputs", "options", "message"),
    [
        (nn.Linear(2, 2), None, {}, "needs example `inputs`"),
        (nn.Linear(2, 2), torch.ones(3, 5), {}, "torch cannot export Linear"),
        (nn.Linear(2, 2), torch.ones(3, 2), {"dims": {"x": {0: "b"}}}, "`dims` names 'x'"),
        (nn.Linear(2, 2), torch.ones(3, 2), {"labels": 2}, "are for a Hugging Face name"),
        (len, torch.ones(3, 2), {}, "give a torch.nn.Module"),
    ],
)
def test_bad_input(tmp_path, source, inputs, options, message):
    with pytest.raises(graphshard.InputError, match=message):
        graphshard.export(source, tmp_path / "model.onnx", inputs, **options)
    assert not list(tmp_path.iterdir())


def test_a_module_is_made_and_exported_under_inference_mode(tmp_path):
    with torch.inference_mode():
        module, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(3, 4)
        module[1].weight = weight = module[0].weight
        graphshard.export(module, path := tmp_path / "m.onnx", [x], training=True)
        assert_same(run_stock(path, {"input": x.numpy()}), {"output": module(x).numpy()})
    assert module[0].weight is weight and module[1].weight is weight
    assert {"0.weight", "1.weight"} & weights_of(path).keys() == {"0.weight"}
