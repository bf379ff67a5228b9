"""A perceptron with the kinds of input that have defaults, and stock onnxruntime beside it."""

import numpy as np
import onnx
import onnxruntime as ort

from tests.harness import assert_same, make_model

ADAPTED = """adapted (float[n,16] x, float[16,64] up, float[64,16] down, float gain, float[16,r] a,
                      float[r,16] b, int64[2] form) => (float[n,16] y, float[m,8] folded, string[n,16] text) {
    h = MatMul (x, up)
    active = Relu (h)
    base = MatMul (active, down)
    low = MatMul (x, a)
    change = MatMul (low, b)
    sum = Add (base, change)
    y = Mul (sum, gain)
    folded = Reshape (x, form)
    text = Cast <to = 8> (x)
}"""


def floats(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def save_adapted(path, **keywords):
    model, feed = make_model(ADAPTED, "down", {"gain": 1, "form": [-1, 8]}, {"n": 3, "r": 0})
    defaults = (onnx.numpy_helper.from_array(feed[name], name) for name in feed if name != "x")
    model.graph.initializer.extend(defaults)
    model.producer_name, model.domain, model.model_version = "maker", "example", 7
    model.doc_string, model.graph.doc_string = "a modèl", "a graph"
    model.metadata_props.add(key="labels", value="yes, no")
    onnx.save(model, path, **keywords)
    return path


def save(path, text, weights=(), **sizes):
    onnx.save(make_model(text, weights, sizes=sizes)[0], path)
    return path


def save_adapter(path, **parameters):
    adapter = ort.AdapterFormat()
    adapter.set_parameters({n: ort.OrtValue.ortvalue_from_numpy(p) for n, p in parameters.items()})
    adapter.export_adapter(str(path))
    return path


def stock(path, options=None):
    options = options or ort.SessionOptions()
    options.log_severity_level = 3
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def assert_all_same(actual, expected):
    assert_same(dict(enumerate(actual)), dict(enumerate(expected)))
