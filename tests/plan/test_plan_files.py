import numpy as np
import pytest

from graphshard import InputError
from graphshard.api.choose_plan import PlanRequest
from graphshard.format.toml import MAX_TOML_BYTES
from graphshard.passes.manager import PassManager
from graphshard.passes.pipeline import PASSES
from graphshard.passes.propagate.choose_layouts import ChooseLayouts
from graphshard.passes.results import TypicalSizes
from graphshard.plan.syntax import read_plan
from tests.harness import make_model
from tests.plan.exports import planned

CLEAN = '[mesh]\nx = 2\n\n[shard]\n"h.0.mlp.up" = "colwise"\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper(),
        CLEAN.replace('"h.0.mlp.up"', "h.0.mlp.up"),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "plan.toml").write_bytes(text.encode())
    assert planned(None, plan=tmp_path / "plan.toml").spec("up") == "[4, 6:x]"


def test_flags_replace_the_files_own(tmp_path):
    (tmp_path / "plan.toml").write_text(CLEAN)
    sharded = planned("y=2", "h.0.mlp.up=rowwise", plan=tmp_path / "plan.toml")
    assert sharded.spec("up") == "[4:y, 6]"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the plan"),
        (b"", "has no mesh"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"[mesh]\nx = = 2", "not valid TOML.*line 2"),
        ("[mesh]\nx =\N{NO-BREAK SPACE}2".encode(), "no-break spaces"),
        (b"[mesh]\nx = 0", "plan.toml: mesh axis 'x' has size 0"),
        (b"[mesh]\nx = 2\n[shards]", r"has 'shards', but takes one each of \[mesh\], \[shard\]"),
        (b"version = 2\n[mesh]\nx = 2", "has version 2, but this graphshard reads version 1"),
        (b"[mesh]\nx = 2\n[shard]\na = 2", "spec of 'a' must be a string"),
        (b"[mesh]\nx = 2\n[shard]\n" + b"a." * 2000 + b"a = 'x'", "over the limit"),
        (b"#" * (MAX_TOML_BYTES + 1), "over the limit of 16 MB"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_bad_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "plan.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_plan(None, None, tmp_path / "plan.toml")


def test_typical_sizes_go_by_the_models_own_names(tmp_path):
    text = "g (float[a, ?] x) => (float[] y) { y = Relu(x) }"
    model, _ = make_model(text, feed={"x": [[0]]})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch size"
    (source := tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    request = PlanRequest(source, dims={"batch size": 5}, inputs={"x": np.zeros((2, 7))})
    manager = PassManager(PASSES, request.context())
    manager.run(until=ChooseLayouts)
    assert manager[TypicalSizes].bytes(manager.graph.outputs[0]) == 5 * 7 * 4
    with pytest.raises(InputError, match="no dynamic dimension 'batch': choose from batch size"):
        PlanRequest(source, dims={"batch": 5})
