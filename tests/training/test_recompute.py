"""`recompute` changes a rank's memory, and no number."""

import re
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import graphshard
from graphshard.format import ops
from graphshard.training.preparation import Preparation
from graphshard.training.sharded_engine import ShardedEngine
from tests.training.peaks import growth
from tests.training.reference import curve, train_in_torch, weights_of
from tests.training.toys import Mlp, Toy, save

TOKENS, WIDTH = 19, 16


def transformer(path, layers=3, middle="u{n} = Tanh (u0{n})", dropout=0.1):
    """All layers read one mask, and the table is tied. `middle` is the feed-forward's function."""
    layer = f"""
        n{{n}} = LayerNormalization (x{{n}}, gain{{n}})
        q0{{n}} = MatMul (n{{n}}, wq{{n}})  q1{{n}} = Reshape (q0{{n}}, split)
        k0{{n}} = MatMul (n{{n}}, wk{{n}})  k1{{n}} = Reshape (k0{{n}}, split)
        v0{{n}} = MatMul (n{{n}}, wv{{n}})  v1{{n}} = Reshape (v0{{n}}, split)
        q{{n}} = Transpose <perm = [0, 2, 1, 3]> (q1{{n}})
        k{{n}} = Transpose <perm = [0, 2, 3, 1]> (k1{{n}})
        v{{n}} = Transpose <perm = [0, 2, 1, 3]> (v1{{n}})
        s0{{n}} = MatMul (q{{n}}, k{{n}})  s{{n}} = Add (s0{{n}}, mask)  p0{{n}} = Softmax (s{{n}})
        p{{n}} = Dropout (p0{{n}}, ratio, training)
        c0{{n}} = MatMul (p{{n}}, v{{n}})  c1{{n}} = Transpose <perm = [0, 2, 1, 3]> (c0{{n}})
        c{{n}} = Reshape (c1{{n}}, join)  o{{n}} = MatMul (c{{n}}, wo{{n}})
        h{{n}} = Add (x{{n}}, o{{n}})  u0{{n}} = MatMul (h{{n}}, up{{n}})  {middle}
        d0{{n}} = MatMul (u{{n}}, down{{n}})  d{{n}} = Dropout (d0{{n}}, ratio, training)
        x{{next}} = Add (h{{n}}, d{{n}})"""
    text = f"""g (int64[batch, seq] ids) => (float[batch, seq, {TOKENS}] logits)
    <int64[4] split = {{0, 0, 4, 4}}, int64[3] join = {{0, 0, {WIDTH}}}, int64 one = {{1}},
     float[1] hidden = {{-1e9}}, float ratio = {{{dropout}}}, bool training = {{1}}> {{
        length = Shape <start = 1> (ids)  square = Concat <axis = 0> (length, length)
        all = Expand (hidden, square)  mask = Trilu (all, one)  x_0 = Gather (table, ids)
        {"".join(layer.format(n=f"_{n}", next=f"_{n + 1}") for n in range(layers))}
        head = Transpose (table)  logits = MatMul (x_{layers}, head)
    }}"""
    own = dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH))
    own |= {"gain": (WIDTH,), "up": (WIDTH, 128), "down": (128, WIDTH)}
    shapes = {f"{name}_{n}": shape for n in range(layers) for name, shape in own.items()}
    random = np.random.default_rng(0)
    shapes["table"] = TOKENS, WIDTH
    return save(path, text, {k: 0.2 * random.standard_normal(s, "f") for k, s in shapes.items()})


def text(rows, length=7):
    ids = np.random.default_rng(0).integers(TOKENS, size=(rows, length))
    return {"ids": ids, "labels": ids}


class ResNet(Toy):
    UNITS = range(3)
    unit = """c{n} = Conv <pads = [1, 1, 1, 1]> (x{n}, wide{n})
        b{n}, m{n}, v{n} = BatchNormalization <training_mode = 1> (
            c{n}, gain{n}, bias{n}, mean{n}, variance{n})
        r{n} = Relu (b{n})  d{n} = Conv (r{n}, narrow{n})  x{next} = Add (x{n}, d{n})  """

    def __init__(self):
        own = {"wide": (12, 3, 3, 3), "gain": 12, "bias": 12, "narrow": (3, 12, 1, 1)}
        super().__init__(**{f"{name}{n}": own[name] for n in self.UNITS for name in own})
        for n in self.UNITS:
            self.register_buffer(f"mean{n}", torch.zeros(12))
            self.register_buffer(f"variance{n}", torch.ones(12))
        self.text = f"""g (float[batch, 3, 6, 6] x0) => (float[batch, 3] y) {{
            {"".join(self.unit.format(n=n, next=n + 1) for n in self.UNITS)}
            pooled = GlobalAveragePool (x3)  y = Flatten (pooled)
        }}"""

    def forward(self, x0):
        for n in self.UNITS:
            wide, *norm, narrow = (
                getattr(self, f"{name}{n}")
                for name in ("wide", "mean", "variance", "gain", "bias", "narrow")
            )
            normed = functional.batch_norm(functional.conv2d(x0, wide, padding=1), *norm, True)
            x0 = x0 + functional.conv2d(normed.relu(), narrow)
        return x0.mean((2, 3))


def program(source, mesh="dp=1", loss="causal-lm", recompute=True, **options):
    prepared = Preparation(source, None, mesh=mesh, loss=loss, recompute=recompute, **options)
    return onnx.load_from_string(prepared.engine.compiled.shipped.model.tobytes()).graph


def repeated(graph):
    return Counter(node.op_type for node in graph.node if "/again" in node.name)


def assert_same_training(source, **options):
    assert repeated(program(source, **options))["MatMul"] >= 10
    options |= {"data": text(10), "batch_size": 5, "loss": "causal-lm"}
    options |= {"optimizer": "sgd", "lr": 0.1}
    plain, lean = (
        graphshard.train(source, f"{recompute}.onnx", recompute=recompute, **options)
        for recompute in (False, True)
    )
    np.testing.assert_allclose(curve(lean.history), curve(plain.history), rtol=1e-5)
    found = weights_of("True.onnx")
    for name, expected in weights_of("False.onnx").items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-6, err_msg=name)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("pp=2", {"accumulate": 2}),
        full("tp=2", {}),
        full("fsdp=2", {"amp": True, "accumulate": 2}),
        full("cp=2", {"cp_attention": "ring"}),
        full("dp=2", {"lora": 2}),
    ],
)
def test_the_same_training_with_dropout(folder, mesh, options):
    assert_same_training(transformer(folder / "in.onnx"), mesh=mesh, **options)


def test_running_statistics_change_once_and_are_not_reduced_again(folder):
    module, random = ResNet(), np.random.default_rng(0)
    source = module.export(folder / "in.onnx")
    assert (again := repeated(program(source, "dp=2", "cross-entropy")))["Conv"] >= 2
    assert not again["AllReduce"]
    batches = [{"x0": random.standard_normal((5, 3, 6, 6), "f"), "labels": np.arange(5) % 3}] * 2
    options = {"optimizer": "sgd", "lr": 0.1}
    run = graphshard.train(source, "out.onnx", data=batches, mesh="dp=2", recompute=True, **options)
    expected, history = train_in_torch(module, batches, **options)
    np.testing.assert_allclose(curve(run.history), history, rtol=1e-4)
    found = weights_of("out.onnx")
    for name, tensor in expected.state_dict().items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-5, err_msg=name)


def test_buffers_that_are_updated_last_do_not_join_the_blocks(folder):
    model = onnx.load(source := transformer(folder / "in.onnx"))
    plain = repeated(program(source))
    for n in range(3):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0), f"most{n}"))
        update = onnx.helper.make_node("CastLike", [f"seen{n}", f"most{n}"], [f"new{n}"])
        update.metadata_props.add(key="graphshard.role", value="update")
        seen = onnx.helper.make_node("ReduceMax", [f"u_{n}"], [f"seen{n}"], keepdims=0)
        model.graph.node.extend([seen, update])
    onnx.save(model, source)
    assert repeated(program(source)) == plain


def test_tp_repeats_at_most_one_sum_a_layer_and_fsdp_gathers_again(folder):
    source = transformer(folder / "in.onnx")
    again = repeated(program(source, "tp=2"))
    assert sum(again[op] for op in ops.COLLECTIVES) == again["AllReduce"] <= 3
    assert repeated(program(source, "fsdp=2"))["AllGather"] >= 10


def test_the_mask_and_frozen_layers_are_computed_once(folder):
    graph = program(transformer(folder / "in.onnx"), freeze=["table", "*0"])
    again = {name.partition("/")[0] for node in graph.node for name in node.output if "/ag" in name}
    assert {"p0_1", "u_1"} <= again
    assert not again & {"mask", "x_0", "p0_0", "u_0", "x_1"}


@pytest.mark.full
def test_a_subgraph_is_copied_and_a_random_op_is_not(folder):
    middle = """flat{n} = Flatten <axis = 2> (u0{n})  drawn{n} = Multinomial (flat{n})
        most{n} = ReduceMax <keepdims = 0> (drawn{n})  real{n} = Cast <to = 1> (most{n})
        low{n} = Less (real{n}, ratio)
        sign{n} = Greater (u0{n}, real{n})
        mask{n} = If (low{n}) <
            then_branch = t () => (bool[batch, seq, 128] e{n}) {{ e{n} = Identity (sign{n}) }},
            else_branch = e () => (bool[batch, seq, 128] f{n}) {{ f{n} = Not (sign{n}) }}>
        u{n} = Where (mask{n}, u0{n}, ratio)"""
    source = transformer(folder / "in.onnx", middle=middle)
    again = repeated(program(source))
    assert again["If"] and not again["Multinomial"]
    assert_same_training(source, mesh="dp=1")


def test_it_says_when_nothing_is_gained(folder):
    prepared = Preparation(Mlp().export(folder / "in.onnx"), None, mesh="dp=1", recompute=True)
    assert ["gains nothing" in each for each in prepared.warnings] == [True]


@pytest.mark.full
def test_a_rank_takes_less_memory(folder):
    source, taken = transformer(folder / "in.onnx", layers=12, dropout=0), []
    for recompute in False, True:
        with graphshard.Trainer(source, mesh="dp=1", loss="causal-lm", recompute=recompute) as t:
            t.step(text(1))
            taken.append(growth(partial(t.step, text(2, 512))))
    assert taken[0] > 12 * 2 * 4 * 512 * 512 * 4  # every layer's attention weights
    assert taken[1] < 0.4 * taken[0]


def test_the_planner_takes_it_only_where_memory_needs_it(folder, monkeypatch):
    monkeypatch.setattr(ShardedEngine, "start", lambda self: None)
    source = transformer(folder / "in.onnx", dropout=0)
    options = {"mesh": "dp=1", "loss": "causal-lm", "typical_batch": text(8, 1024)}
    roomy = graphshard.Trainer(source, memory="9GB", **options)
    assert not roomy.choice.recompute and not roomy.warnings
    options["memory"] = roomy.choice.peak - 1
    tight = graphshard.Trainer(source, save_plan="plan.toml", **options)
    assert tight.choice.recompute and tight.choice.peak < 0.8 * roomy.choice.peak
    assert tight.choice.candidates[0].seconds > roomy.choice.candidates[0].seconds
    assert "--recompute" in tight.warnings[0] and "--recompute" in Path("plan.toml").read_text()


@pytest.mark.full
def test_what_does_not_fit_and_what_would(folder):
    source = transformer(folder / "in.onnx", dropout=0)
    options = {"mesh": "dp=1", "loss": "causal-lm", "typical_batch": text(8, 1024)}
    with pytest.raises(graphshard.InputError, match=r"^even with --recompute, no plan") as refusal:
        Preparation(source, None, memory="100MB", **options)
    options["memory"] = re.search(r"Give --memory ([\d.]+\w+)", str(refusal.value))[1]
    assert Preparation(source, None, **options).choice.recompute
    with pytest.raises(graphshard.InputError, match=r"^no plan"):
        Preparation(source, None, recompute=False, **options)


@pytest.mark.full
def test_a_checkpoint_keeps_the_planners_choice_and_resume_may_change_it(folder):
    source = transformer(folder / "in.onnx", layers=4, dropout=0)
    options = {"mesh": "dp=1", "loss": "causal-lm", "typical_batch": text(8, 1024)}
    peak = Preparation(source, None, memory="9GB", **options).choice.peak
    for given, expected in (
        ({"memory": peak - 1}, True),
        ({"resume": "run"}, True),
        ({"resume": "run", "recompute": False}, False),
    ):
        with graphshard.Trainer(source, **options, **given) as trainer:
            trainer.step(text(2))
            trainer.checkpoint("run")
            model = trainer._engine.compiled.shipped.model.tobytes()
        assert bool(repeated(onnx.load_from_string(model).graph)) == expected
