import random
import time

import numpy as np
import onnx
import pytest
from onnx import helper

import graphshard
from graphshard import InputError
from graphshard.format import ops
from tests.format.handmade import HEADER, parse, save_linear

BLOCK = """g (float[n, 4] x, bool flag) => (float[n, 4] y, float[n, 4] z)
<float[4] w = {1, 2, 3, 4}, float[n, 4] a> {
    a = Mul(x, w)
    b = LeakyRelu <alpha = 0.1> (a)
    c = Sub(b, a)
    unread = Exp(c)
    d = If (flag) <then_branch = t () => (float[n, 4] p) { p = Neg(c) },
                   else_branch = e () => (float[n, 4] q) { q = Abs(c) }>
    y = Tanh(d)
    z = Sin(y)
}"""


@pytest.fixture
def compare(tmp_path):
    def run(*models, **options):
        paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
        for model, path in zip(models, paths, strict=True):
            onnx.save(parse(model) if isinstance(model, str) else model, path)
        return graphshard.diff(*paths, **options)

    return run


def scrambled(model, seed=0):
    """The model with its inner names exchanged at random, and its nodes in any order."""
    model, chance = onnx.load_from_string(model.SerializeToString()), random.Random(seed)
    graphs = list(ops.graphs(model.graph))
    names = {name for node in ops.walk(model.graph.node) for name in node.output}
    names |= {tensor.name for tensor in model.graph.initializer}
    names = sorted(names - {value.name for value in model.graph.output})
    new = dict(zip(names, chance.sample(names, len(names)), strict=True))
    for graph in reversed(graphs):
        for value in (*graph.value_info, *graph.output, *graph.initializer):
            value.name = new.get(value.name, value.name)
        for node in graph.node:
            for field in node.input, node.output:
                field[:] = [new.get(name, name) for name in field]
        graph.node.sort(key=lambda _: chance.random())
    return model


def layers(count, changed=()):
    """Residual layers that look all alike."""
    nodes, x = [], "x"
    for i in range(count):
        nodes += [
            helper.make_node("Mul", [x, "w"], [f"m{i}"]),
            helper.make_node("Tanh" if i in changed else "Relu", [f"m{i}"], [f"r{i}"]),
            helper.make_node("Add", [x, f"r{i}"], [x := f"x{i}"]),
        ]
    model = parse(f"g (float[1] x) => (float[1] y) <float w = {{2}}> {{ y = Neg({x}) }}")
    model.graph.node.extend(nodes)
    return model


@pytest.mark.parametrize("seed", range(5))
def test_ignores_names_and_order(compare, seed):
    assert not compare(BLOCK, scrambled(parse(BLOCK), seed))


@pytest.mark.parametrize(
    ("old", "new", "removed", "added"),
    [
        ("Tanh", "Cos", "y: float[n, 4] = Tanh(d)", "y: float[n, 4] = Cos(d)"),
        ("0.1", "0.2", "b = LeakyRelu<alpha=0.1>(a)", "b = LeakyRelu<alpha=0.2>(a)"),
        ("Sub(b, a)", "Sub(a, b)", "c = Sub(b, a)", "c = Sub(a, b)"),
        ("Exp(c)", "Exp(b)", "unread = Exp(c)", "unread = Exp(b)"),
        ("[n, 4] a", "[n, 5] a", "a: float[n, 4] = Mul(x, w)", "a: float[n, 5] = Mul(x, w)"),
        (
            "3, 4}",
            "3, 5}",
            "w: float[4] = constant {1.0, 2.0, 3.0, 4.0}",
            "w: float[4] = constant {1.0, 2.0, 3.0, 5.0}",
        ),
        (
            "Neg",
            "Erf",
            "[then_branch] p: float[n, 4] = Neg(c)",
            "[then_branch] p: float[n, 4] = Erf(c)",
        ),
    ],
)
def test_one_change_is_one_line(compare, old, new, removed, added):
    lines = compare(BLOCK, BLOCK.replace(old, new)).text.splitlines()
    assert [line for line in lines if line[0] in "+-"] == [f"-{removed}", f"+{added}"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("flag", "other"),
        ("z", "other"),
        ("y, float[n, 4] z", "z, float[n, 4] y"),
        ("unread = Exp(c)", ""),
        ("t () => (float[n, 4] p) { p = Neg(c) }", "t () => (float[n, 4] p) { p = Abs(c) }"),
    ],
)
def test_sees_the_interface_and_unread_nodes(compare, old, new):
    assert compare(BLOCK, BLOCK.replace(old, new))


def test_an_inserted_node_reads_like_a_unified_diff(compare):
    result = compare(BLOCK, BLOCK.replace("c = Sub(b, a)", "k = Cos(b) c = Sub(k, a)"))
    assert (result.added, result.removed, result.changed) == (1, 0, 1)
    assert result.text.splitlines() == [
        "@@",
        " a: float[n, 4] = Mul(x, w)",
        " b = LeakyRelu<alpha=0.1>(a)",
        "+k = Cos(b)",
        "-c = Sub(b, a)",
        "+c = Sub(k, a)",
        " [else_branch] q: float[n, 4] = Abs(c)",
        " [then_branch] p: float[n, 4] = Neg(c)",
    ]


def test_kept_names_make_the_text_independent_of_generated_ones(compare):
    changed = parse(BLOCK.replace("c = Sub(b, a)", "k = Cos(b) c = Sub(k, a)"))
    texts = {compare(BLOCK, scrambled(changed, seed), keep_names=()).text for seed in range(4)}
    assert len(texts) == 1
    assert "+%cos1 = Cos(%leakyrelu1)" in texts.pop()


def test_sees_our_metadata_but_neither_others_nor_generated_symbols(compare):
    def noted(key, text):
        model = parse(BLOCK)
        model.graph.value_info[0].metadata_props.add(key=key, value=text)
        return model

    assert "# spec [n:dp, 4]" in compare(BLOCK, noted(ops.SPEC, "[n:dp, 4]")).text
    assert not compare(BLOCK, noted("pkg.torch.stack_trace", "line 3"))
    assert not compare(*(BLOCK.replace("[n, 4] a", f"[unk__{i}, 4] a") for i in (1, 2)))


def test_sees_into_functions(compare):
    text = """g (float[1] x) => (float[1] y) { y = local.f(x) }
    <domain: "local", opset_import: ["": 18]> f (a) => (b) { t = Neg(a) b = Abs(t) }"""
    assert not compare(text, text.replace("t = Neg(a) b = Abs(t)", "u = Neg(a) b = Abs(u)"))
    assert compare(text, text.replace("Neg", "Exp")).changed == 1


def test_changes_among_alike_layers_stay_small_and_fast(compare):
    old, new = layers(2000), scrambled(layers(2000, changed={3, 700, 701, 1500}))
    start = time.process_time()
    result = compare(old, new)
    assert (result.added, result.removed, result.changed) == (0, 0, 4)
    assert time.process_time() - start < 10


def test_weights_are_compared_by_content_wherever_they_are_stored(tmp_path):
    def save(name, last, **options):
        model = parse("g (float[99] x) => (float[99] y) { y = Add(x, w) }")
        weight = onnx.numpy_helper.from_array(np.float32([0] * 98 + [last]), "w")
        model.graph.initializer.append(weight)
        onnx.save(model, tmp_path / name, size_threshold=0, **options)
        return tmp_path / name

    outside = save("outside.onnx", 1, save_as_external_data=True, location="data")
    assert not graphshard.diff(save("same.onnx", 1), outside)
    assert graphshard.diff(save("other.onnx", 2), outside).changed == 1
    (tmp_path / "data").unlink()
    with pytest.raises(InputError, match="keep it beside the model"):
        graphshard.diff(outside, outside)


def test_sharded_models_differ_by_their_weights_and_not_by_their_file_names(tmp_path):
    for name, scale in ("a", 1), ("b", 1), ("c", 2):
        save_linear(tmp_path / name, scale)
    assert not graphshard.diff(tmp_path / "a", tmp_path / "b")
    assert graphshard.diff(tmp_path / "a", tmp_path / "c").changed == 2


def test_reads_text_as_editors_save_it(tmp_path):
    text, binary = tmp_path / "a.ONNXTXT", tmp_path / "b.onnx"
    text.write_text("# café\n" + HEADER + BLOCK, encoding="utf-8-sig", newline="\r\n")
    onnx.save(parse(BLOCK), binary)
    assert not graphshard.diff(text, binary)
    text.write_text("g (")
    with pytest.raises(InputError, match="not an ONNX text model"):
        graphshard.diff(text, binary)
