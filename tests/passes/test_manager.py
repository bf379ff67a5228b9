import onnx
import onnx_ir as ir
import pytest

import graphshard
from graphshard.graph.program import Program
from graphshard.passes.context import Context, GraphState, Pass
from graphshard.passes.manager import PassManager, PassOrderError
from graphshard.passes.pipeline import PASSES
from graphshard.passes.results import Layouts
from graphshard.passes.training.pipeline import TRAINING_PASSES
from graphshard.passes.training.results import TrainingSetup
from graphshard.plan.syntax import read_plan
from graphshard.testing import fill_weights
from graphshard.training.preparation import Preparation

BY_NAME = {each.name: each for each in (*PASSES, *TRAINING_PASSES)}


def product():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        g (float[batch, 4] x, float[4, 8] w) => (float[batch, 8] y) { y = MatMul(x, w) }
    """)
    fill_weights(model.graph, ["w"])
    return model


def manager_of(passes):
    context = Context(Program(ir.from_proto(product())), read_plan("dp=2", None, None))
    return PassManager(passes, context)


@pytest.mark.parametrize(
    ("passes", "moved", "before", "message"),
    [
        (PASSES, "simplify", "infer_sizes", "simplify requires .* SIZED, not CANONICAL"),
        (PASSES, "unpack", "annotate", "unpack requires .* FOLDED, not BOUND"),
        (PASSES, "seed_random", "schedule", "seed_random requires .* LOWERED, not LOCAL"),
        (TRAINING_PASSES, "differentiate", "add_loss", "differentiate reads LossSums, which no"),
    ],
)
def test_a_wrong_order_is_refused_before_any_pass_runs(passes, moved, before, message):
    order = [each for each in passes if each.name != moved]
    order.insert(order.index(BY_NAME[before]), BY_NAME[moved])
    manager = manager_of(order)
    manager.give(TrainingSetup([]))
    with pytest.raises(PassOrderError, match=message):
        manager.run()
    assert manager.done == 0


def test_a_new_pass_gets_what_it_reads_and_hands_on_what_it_returns():
    class Count(int):
        pass

    class CountSplits(Pass):
        name = "count_splits"
        requires = GraphState.LAID_OUT

        layouts: Layouts

        def run(self) -> Count:
            return Count(sum(bool(spec.splits) for spec in self.layouts.specs.values()))

    at = PASSES.index(BY_NAME["insert_reshards"])
    manager = manager_of([*PASSES[:at], CountSplits, *PASSES[at:]])
    manager.run(until=CountSplits)
    with pytest.raises(PassOrderError, match="no pass has given Count"):
        manager[Count]
    manager.run()
    assert manager[Count] == 1  # y, by its rows


def test_training_dumps_every_pass_and_warns_as_without(tmp_path):
    onnx.save(product(), source := tmp_path / "in.onnx")
    dumped = Preparation(source, None, dump=tmp_path / "passes")
    files = sorted((tmp_path / "passes").iterdir())
    assert [file.stem[3:] for file in files] == ["load", *(each.name for each in TRAINING_PASSES)]
    first, last = ({v.name for v in onnx.load(files[at]).graph.input} for at in (0, -1))
    assert first == {"x"}
    assert last >= {"x", "labels", "scale"}
    assert dumped.warnings == ["no plan given: using dp=1"]


def test_a_training_dump_spares_the_model(tmp_path):
    onnx.save(product(), source := tmp_path / "03_set_mode.onnx")
    with pytest.raises(graphshard.InputError, match="03_set_mode"):
        graphshard.Trainer(source, dump=tmp_path)
    assert onnx.load(source) == product()
