"""A Session beside the InferenceSession that it stands for."""

import queue
import re
import subprocess
import sys
from functools import partial

import numpy as np
import onnxruntime as ort
import pytest

from graphshard import InputError, RunError, Session
from graphshard.dropin import config_keys
from graphshard.runtime.execute.inference import Inference
from tests.dropin.samples import assert_all_same, floats, save, save_adapted, save_adapter, stock

X = floats(5, 16)
CPU = "CPUExecutionProvider"


class Telling(Inference):
    def settings(self):
        options = self.executor.steps[0].session.get_session_options()
        entry = options.get_session_config_entry("session.disable_prepacking")
        return [int(options.graph_optimization_level), entry, self._rank.engine.threads]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_adapted(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="module")
def original(path):
    return stock(path)


@pytest.fixture(scope="module")
def session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    with Session(path, options, ort.get_available_providers(), mesh="tp=2") as session:
        yield session


def test_the_getters_tell_what_onnxruntimes_do(session, original, path):
    def told(each):
        lists = each.get_inputs(), each.get_outputs(), each.get_overridable_initializers()
        meta = each.get_modelmeta()
        fields = [name for name in dir(ort.ModelMetadata) if not name.startswith("_")]
        return (
            [sorted((a.name, a.type) for a in arguments) for arguments in lists],
            {a.name: a.shape for a in (*lists[0], *lists[2]) if a.name not in ("a", "b")},
            {name: getattr(meta, name) for name in fields},
            each.get_providers(),
            each.get_provider_options(),
        )

    assert told(session) == told(original)
    assert session.get_session_options().intra_op_num_threads == 1
    assert session._model_path == str(path)
    session.set_providers([CPU], [{}])
    with Session(session.path, mesh={"tp": 2}, threads=1) as sharded:
        assert told(sharded) == told(original)


@pytest.mark.parametrize(
    "fed",
    [
        {},
        {"up": floats(16, 64)},
        {"gain": np.array(3, np.float32)},
        {"a": floats(16, 3), "b": floats(3, 16)},
    ],
    ids=lambda fed: "+".join(fed),
)
def test_inputs_that_have_defaults_can_be_fed_for_one_run(session, original, fed):
    for feed in {"x": X, **fed}, {"x": X}:
        assert_all_same(session.run(None, feed, None), original.run(None, feed))
    assert session._variant is None


def test_an_active_adapter_feeds_its_parameters(session, original, tmp_path):
    def activating(**parameters):
        adapter, options = ort.LoraAdapter(), ort.RunOptions()
        adapter.Load(str(save_adapter(tmp_path / "one.onnx_adapter", **parameters)))
        options.add_active_adapter(adapter)
        return options, adapter

    options, _adapter = activating(a=floats(16, 2), b=floats(2, 16))
    for feed in {"x": X}, {"x": X, "a": floats(16, 2, seed=2)}:
        expected = original.run(["y"], feed, options)
        assert np.abs(expected[0] - original.run(["y"], {"x": X})[0]).max() > 1
        assert_all_same(session.run(["y"], feed, options), expected)
    options, _adapter = activating(stray=floats(2))
    with pytest.raises(InputError, match="stray"):
        session.run(None, {"x": X}, options)


def test_ort_values_go_in_and_come_out(session, original):
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    expected = original.run_with_ort_values(None, feed)
    found = session.run_with_ort_values(None, feed)
    assert [value.data_type() for value in found] == [value.data_type() for value in expected]
    assert_all_same([value.numpy() for value in found], [value.numpy() for value in expected])
    assert_all_same(session.run(None, feed), original.run(None, feed))


def test_a_binding_reads_and_writes_the_callers_memory(session, original):
    def bound(each):
        x, y, binding = X.copy(), np.zeros_like(X), each.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_ortvalue_input("up", ort.OrtValue.ortvalue_from_numpy(floats(16, 64)))
        binding.bind_output("folded")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        x *= 3
        each.run_with_iobinding(binding)
        first = [*binding.copy_outputs_to_cpu(), y.copy()]
        binding.clear_binding_outputs()
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
        binding.bind_ortvalue_output("y", value := ort.OrtValue.ortvalue_from_numpy(X.copy()))
        each.run_with_iobinding(binding, ort.RunOptions())
        return [*first, value.numpy().copy(), binding.get_outputs()[0].numpy().copy()]

    assert_all_same(bound(session), bound(original))
    binding, short = session.io_binding(), np.zeros((4, 16), np.float32)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, short.shape, short.ctypes.data)
    with pytest.raises(
        InputError, match=r"is float32\[5, 16\], but the buffer .* float32\[4, 16\]"
    ):
        session.run_with_iobinding(binding)
    assert not short.any()
    binding.bind_output("y")
    binding.bind_output("text")
    session.run_with_iobinding(binding)
    found = [value.numpy() for value in binding.get_outputs()]
    assert_all_same(found, original.run(["y", "text"], {"x": X}))


def test_it_can_take_the_place_of_onnxruntimes_class(path, original, monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", partial(Session, mesh="dp=2", threads=1))
    with ort.InferenceSession(path, sess_options=ort.SessionOptions(), providers=[CPU]) as session:
        (text,) = session.run_with_ort_values(["text"], {"x": X}, ort.RunOptions())
    assert_all_same([text.numpy()], original.run(["text"], {"x": X}))


def test_run_async_calls_back_with_results_or_an_error(session, original):
    answers = queue.Queue()
    for tag, feed in enumerate([{"x": X}, {"z": X}]):
        session.run_async(["y"], feed, lambda *answer: answers.put(answer), tag)
    (results, first, error), (none, second, message) = (answers.get(timeout=60) for _ in range(2))
    assert (first, error, none, second) == (0, "", [], 1)
    assert "no input 'z'" in message
    assert_all_same(results, original.run(["y"], {"x": X}))


def test_run_options_are_honoured_or_refused(session, original):
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert_all_same(session.run(None, {"x": X}, options), original.run(None, {"x": X}, options))
    options.only_execute_path_to_fetches = True
    with pytest.raises(InputError, match="only_execute_path_to_fetches"):
        session.run(None, {"x": X}, options)
    options.terminate = True
    with pytest.raises(RunError, match="terminate"):
        session.run(None, {"x": X}, options)


def test_session_options_reach_the_ranks(path, monkeypatch):
    monkeypatch.setattr("graphshard.runtime.session.Inference", Telling)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 3, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("n", 5)
    with Session(path.read_bytes(), options, mesh="tp=2") as session:
        assert session._ranks.call(Telling.settings) == [1, "1", 3]
        original = stock(path, options)
        assert session.get_inputs()[0].shape == original.get_inputs()[0].shape == [5, 16]
        assert_all_same(session.run(None, {"x": X}), original.run(None, {"x": X}))


def test_a_refused_run_leaves_ranks_without_an_arena_usable(tmp_path):
    """The sum goes through the transport, and is so large that freeing it unmaps it."""
    text = """g (double[2,1] table, int64[n] ids, double[1,w] row) => (double[1,w] y) {
        axes = Constant <value_ints = [0]> ()
        picked = Gather (table, ids)
        rows = Mul (picked, row)
        y = ReduceSum (rows, axes)
    }"""
    path = save(tmp_path / "model.onnx", text, n=2, w=1)
    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = False
    feed = {"table": np.array([[1.0], [2.0]]), "ids": [0, 1], "row": floats(1, 8).astype(float)}
    with Session(path, options, mesh="x=2", shard={"ids": "x"}) as session:
        with pytest.raises(InputError, match=r"out of range.*rank 1"):
            session.run(None, feed | {"ids": [0, 9], "row": np.ones((1, 5_000_000))})
        assert_all_same(session.run(None, feed), stock(path).run(None, feed))


DOWN = ort.OrtValue.ortvalue_from_numpy(floats(64, 16))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("enable_profiling", True),
        ("optimized_model_filepath", "optimized.onnx"),
        ("execution_mode", ort.ExecutionMode.ORT_PARALLEL),
        ("log_severity_level", 0),
        ("add_initializer", ("down", DOWN)),
        ("add_external_initializers", (["down"], [DOWN])),
        ("add_external_initializers_from_files_in_memory", (["data"], [DOWN.numpy()], [4096])),
        ("add_session_config_entry", ("session.disable_cpu_ep_fallback", "1")),
    ],
)
def test_a_session_option_that_cannot_be_honoured_is_refused_by_name(path, name, change):
    options = ort.SessionOptions()
    getattr(options, name)(*change) if isinstance(change, tuple) else setattr(options, name, change)
    with pytest.raises(InputError, match=change[0] if "config" in name else name):
        Session(path, options, mesh="tp=2")


def test_other_arguments_are_refused_by_name(path, session):
    for arguments, keywords, message in [
        ((path, None, ["TensorrtExecutionProvider", CPU]), {"mesh": "tp=2"}, "Tensorrt"),
        ((path, None, [(CPU, {"arena": 1})]), {"mesh": "tp=2"}, "option arena"),
        ((path, None, [CPU], [{"arena": 1}]), {"mesh": "tp=2"}, "option arena"),
        ((path, None, [CPU]), {"mesh": "tp=2", "provider": "webgpu"}, "differ"),
        ((path,), {}, "not a sharded model: give a mesh"),
        ((session.path,), {"mesh": "tp=4"}, "already sharded, over tp=2"),
    ]:
        with pytest.raises(InputError, match=message):
            Session(*arguments, **keywords)


def test_the_entries_that_are_passed_on_are_onnxruntimes():
    with open(ort.capi.onnxruntime_pybind11_state.__file__, "rb") as library:  # noqa: PTH123
        known = set(re.findall(rb"(?:session|optimization)\.[a-z_0-9.]+", library.read()))
    assert {k.encode() for k in config_keys.HONOURED if not k.startswith("mlas")} <= known


def test_custom_ops_come_from_the_libraries_that_the_user_names(tmp_path):
    asking = "import onnxruntime_extensions as e; print(e.get_library_path())"
    library = subprocess.check_output([sys.executable, "-c", asking], text=True).strip()
    text = """<ir_version: 10, opset_import: ["" : 20, "ai.onnx.contrib" : 1]>
    g (float[n,16] x, float[16,64] up, float[64,16] down) => (float[n,16] y) {
        h = MatMul (x, up)
        below, above = ai.onnx.contrib.NegPos (h)
        y = MatMul (above, down)
    }"""
    path = save(tmp_path / "model.onnx", text, "up down", n=1)
    options = ort.SessionOptions()
    options.register_custom_ops_library(library)
    with pytest.raises(InputError, match=r"NegPos.*custom_ops="):
        Session(path, options, mesh="dp=2", threads=1)
    with Session(path, mesh="dp=2", threads=1, custom_ops=[library]) as session:
        assert_all_same(session.run(None, {"x": X}), stock(path, options).run(None, {"x": X}))
    command = [sys.executable, "-m", "graphshard", "verify", path, session.path]
    assert subprocess.run([*command, "--custom-ops", library]).returncode == 0
    with pytest.raises(InputError, match="no such file"):
        Session(session.path, custom_ops=["libm.so.6"])
