"""What the walk promises, whatever the rules."""

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

from graphshard import InputError  # noqa: E402
from graphshard.autodiff import differentiate, is_backward  # noqa: E402
from graphshard.graph.facts import is_arithmetic  # noqa: E402
from tests.autodiff.gradients import prepare, torch_gradients, with_gradients  # noqa: E402
from tests.harness import assert_same, make_model, run_stock  # noqa: E402


def differentiated(text, wrt):
    """The forward nodes, the graph afterwards, and the gradients by name. y is its own seed."""
    program = prepare(make_model(text, sizes={"n": 2})[0]).context.program
    graph, forward = program.graph, list(program.graph)
    chosen = [value for value in graph.inputs if value.name in wrt.split()]
    found = differentiate(program, {graph.outputs[0]: graph.outputs[0]}, chosen).of
    return forward, graph, {value.name: gradient for value, gradient in found.items()}


def test_only_what_lies_between_weights_and_seeds_gets_a_gradient():
    forward, graph, found = differentiated(
        """g (float[n,3] x, float[3,3] frozen, float[3,3] w, float[3] idle) => (float[] y, float[] z)
        { a = MatMul (x, frozen)  b = MatMul (a, w)  y = Tanh (b)  z = Add (y, idle) }""",
        "w idle",
    )
    assert found.keys() == {"y", "b", "w"}
    added = [node for node in graph if node not in forward and not is_arithmetic(node)]
    assert added == list(filter(is_backward, graph))
    assert [node.op_type for node in added].count("Gemm") == 1


def test_weights_with_equal_gradients_get_values_of_their_own():
    text = "g (float[3] a, float[3] b) => (float[] y) { y = Add (a, b) }"
    _, _, found = differentiated(text, "a b")
    assert len({found["a"], found["b"], found["y"]}) == 3


def test_every_op_without_a_gradient_is_named():
    text = """g (float[n,2,2,2] x, float[n,2,2,2] frozen, bool c) => (float[] y) {
        [first] a = LRN <size = 1> (x)
        b = LRN <size = 1> (a)
        aside = LpPool <kernel_shape = [1, 1]> (frozen)
        d = Add (b, aside)
        [choice] e = If (c) <then_branch = t () => (float[] p) { p = Neg (d) },
                             else_branch = f () => (float[] q) { q = Abs (d) }>
        [trace] y = Einsum <equation = "abii->ab"> (e)
    }"""
    with pytest.raises(InputError) as error:
        differentiated(text, "x")
    assert str(error.value).startswith(
        "no gradient for Einsum (node 'trace': it takes a diagonal), If (node 'choice'), "
        "LRN (node 'first' and 1 more): "
    )


def test_integer_paths_are_not_followed():
    _, _, found = differentiated(
        """g (float[n,3] x, float[3,3] w) => (float[] y)
        { a = LpNormalization (x)  i = ArgMax <axis = 1> (a)  y = Gather (w, i) }""",
        "x w",
    )
    assert found.keys() == {"y", "w"}


def test_float16_compute_gives_float32_weights_float32_gradients():
    model, feed = make_model(
        """g (int64[n] ids, float[5,8] table, float[8] gain, float[8,4] w) => (float[] y) {
            half = Cast <to = 10> (table)  g = Cast <to = 10> (gain)  v = Cast <to = 10> (w)
            rows = Gather (half, ids)  unit = LayerNormalization (rows, g)  r = Relu (unit)
            h = MatMul (r, v)  p = Softmax (h)  y = Cast <to = 1> (p)
        }""",
        feed={"ids": [0, 3, 3, 4]},
    )

    def function(ids, table, gain, w):
        return (torch.layer_norm(table[ids], [8], gain).relu() @ w).softmax(-1)

    wrt = ["table", "gain", "w"]
    found = run_stock(with_gradients(model, wrt), feed)
    del found["y"]
    assert_same(found, torch_gradients(function, feed, wrt), tolerance=1e-2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("results", ["y", "y, mask"])
def test_dropout_uses_the_forward_mask(training, results):
    text = f"g (float[64] x, float p, bool t) => (float[64] y) {{ {results} = Dropout (x, p, t) }}"
    model, feed = make_model(text, feed={"p": 0.25, "t": training})
    model = with_gradients(model, ["x"])
    onnx.checker.check_model(model, full_check=True)
    found = run_stock(model, feed)
    assert (found["y"] == 0).any() == training
    np.testing.assert_allclose(
        found["d_x"], (np.cos(found["y"]) + 2) * found["y"] / feed["x"], 1e-5
    )
