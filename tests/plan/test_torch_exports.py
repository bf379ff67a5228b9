"""Names and orientations against what torch itself exports."""

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.graph.load import load_model
from graphshard.graph.torch_names import TorchNames
from tests.harness import assert_same, run_stock, shard

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", params=["dynamo", "unoptimized", "legacy"])
def exported(request, tmp_path_factory):
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(10, 8)
            self.conv = nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8))
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8, bias=False))
                for _ in range(2)
            )
            self.head = nn.Linear(8, 6)

        def forward(self, ids):
            x = self.conv(self.embed(ids).transpose(1, 2)).transpose(1, 2)
            for block in self.blocks:
                x = x + block(x)
            return self.head(x.mean(1))

    torch.manual_seed(0)
    net, ids = Net().eval(), torch.arange(8).reshape(2, 4)
    path = tmp_path_factory.mktemp(request.param) / "net.onnx"
    options = {"dynamo": request.param != "legacy", "optimize": request.param == "dynamo"}
    torch.onnx.export(net, (ids,), path, input_names=["ids"], **options)
    return net, path, {"ids": ids.numpy()}


def test_each_parameter_is_found_in_torchs_orientation(exported):
    net, path, _ = exported
    graph = load_model(path)[0].graph
    parameters = TorchNames.of(graph).parameters
    for name, want in net.named_parameters():
        if want.ndim > 1:
            (found,) = parameters[name]
            stored = graph.initializers[found.weight].const_value.numpy()
            # A fused BatchNorm scales the convolution by 1/sqrt(1 + epsilon).
            np.testing.assert_allclose(stored.transpose(found.dims), want.detach(), rtol=1e-4)


@pytest.mark.parametrize(
    ("entries", "collectives"),
    [
        (["blocks.*.0=colwise", "blocks.*.2=rowwise"], ["AllReduce"] * 2),
        (["blocks.*.0.weight=x,_", "blocks.*.2.weight=_,x"], ["AllReduce"] * 2),
        (["embed=colwise", "conv.0=rowwise"], ["AllReduce"]),
        (["head=colwise"], ["AllGather"]),
        (["blocks.*=_,x,_"], ["AllReduce"]),
    ],
)
def test_plans_read_alike_on_every_export(exported, entries, collectives):
    _, path, feed = exported
    sharded = shard(path, "x=2", *entries, strict=True)
    assert (sharded.collectives, sharded.warnings) == (collectives, [])
    assert_same(sharded.run_unrolled(feed), run_stock(path, feed))


def test_an_annotated_export_passes_the_checker(exported, tmp_path):
    _, path, feed = exported
    annotated = graphshard.annotate(path, tmp_path / "annotated.onnx", mesh="dp=2,tp=2").path
    onnx.checker.check_model(annotated, full_check=True)
    assert_same(run_stock(annotated, feed), run_stock(path, feed))
