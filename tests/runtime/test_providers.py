"""Accelerators. WebGPU runs on Mesa's software Vulkan driver, so it needs no GPU."""

import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import onnxruntime
import pytest

import graphshard
from graphshard import InputError, Mesh, RunError
from graphshard.format import ops
from graphshard.format.element_types import DTYPES
from graphshard.format.sharded import ShardedModel
from graphshard.runtime import cuda_driver, providers
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.ranks import open_ranks
from graphshard.runtime.session import _check_feed
from graphshard.runtime.signature import ModelSignature
from tests.format.handmade import parse, run_stock
from tests.runtime.on_device import OnDevice
from tests.runtime.residents import Probe
from tests.runtime.samples import ROOT
from tests.training.reference import assert_agrees, curve, train_in_torch
from tests.training.toys import Decoder

HAS_CUDA = providers.Cuda.ort_name in onnxruntime.get_available_providers()
# The sizes from NonZero are computed on the host, in the middle of the accelerator's work.
COUNTING = """
g (float[b, 8] x, int64[b] ids) => (float[b, 8] y, float[b, 8] carried)
<float[3] table = {1, 2, 3}, int64[1] last = {-1}> {
    carried = Exp(x)
    positive = Relu(x)
    found = NonZero(positive)
    size = Shape <start = 1> (found)
    count = Cast <to = 1> (size)
    root = Sqrt(count)
    picked = Gather(table, ids)
    column = Unsqueeze(picked, last)
    scaled = Mul(carried, column)
    y = Div(scaled, root)
}
"""


@pytest.fixture(params=["webgpu", "cuda"])
def provider(request, monkeypatch):
    if request.param == "cuda":
        if not HAS_CUDA or cuda_driver.count_devices() < 2:
            pytest.skip("needs onnxruntime-gpu and two GPUs")
        return request.param
    prefix = ROOT / ".cache" / "lavapipe"
    if not (prefix / "lib" / "libvulkan.so.1").exists():
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba, to install Mesa's software Vulkan driver")
        packages = ["-c", "conda-forge", "mesa-lavapipe", "libvulkan-loader"]
        subprocess.run(["micromamba", "create", "-y", "-q", "-p", prefix, *packages], check=True)
    monkeypatch.setenv("VK_DRIVER_FILES", str(next(prefix.glob("share/vulkan/icd.d/lvp_*.json"))))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(prefix / "lib"), prepend=":")
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    return request.param


def assert_close(outputs, source, feed):
    for actual, expected in zip(outputs, run_stock(source, **feed), strict=True):
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


def check_on_ranks(source, path, mesh, provider, feeds):
    """Check the numbers and the placement. Returns the ops that ran on the accelerator."""
    graphshard.rewrite(source, path, mesh=mesh)
    model = ShardedModel.load(path)
    graph, signature = model.proto.graph, ModelSignature(model)
    locations = {i.name: ops.metadata(i)[ops.LOCATION] for i in (*graph.value_info, *graph.output)}
    ranks = open_ranks(Probe, mesh=Mesh(mesh), options=Options.checked(provider=provider))
    try:
        ranks.call(Probe.open, str(path))
        for feed in feeds:
            given, _, sizes = _check_feed(signature, feed)
            *outputs, ran = ranks.call(
                Probe.infer, given, {}, sizes, list(signature.outputs), {}, []
            )
            assert_close(outputs, source, feed)
        assignments = ranks.call(Probe.accelerated_nodes)
    finally:
        ranks.close()

    computed = {name for node in graph.node if not node.domain for name in node.output}
    seen = {name: device for live in ran for name, device in live.items() if name in computed}
    assert provider in seen.values()
    assert all(device == "cpu" for name, device in seen.items() if locations[name] == ops.HOST)
    on_host = {
        node.name
        for node in graph.node
        # The accelerator's Shape kernel only reads a tensor's header.
        if node.op_type != "Shape" and all(locations.get(n) == ops.HOST for n in node.output)
    }
    assert on_host - {""}
    for accelerated in assignments:
        assert not {name for name, _ in accelerated} & (on_host - {""})
    return {op for _, op in assignments[0]}


@pytest.mark.full
@pytest.mark.parametrize("mesh", ["tp=2", "dp=2"])
def test_minilm(provider, mesh, corpus, tmp_path):
    folder = corpus("minilm")
    feeds = [dict(np.load(folder / name)) for name in ("inputs.npz", "inputs_odd.npz")]
    feeds.append({name: array[:1] for name, array in feeds[0].items()})
    accelerated = check_on_ranks(folder / "model.onnx", tmp_path / "o.onnx", mesh, provider, feeds)
    assert "MatMul" in accelerated


@pytest.mark.full
def test_host_arithmetic_within_a_segment_and_handles(provider, tmp_path):
    source, path = tmp_path / "in.onnx", tmp_path / "out.onnx"
    model = parse(COUNTING)
    del model.opset_import[1]
    for node in model.graph.node:
        node.name = node.output[0]
    source.write_bytes(model.SerializeToString())
    feed = {"x": np.random.default_rng(0).standard_normal((3, 8), np.float32), "ids": np.arange(3)}
    accelerated = check_on_ranks(source, path, "dp=2", provider, [feed])
    assert "Exp" in accelerated
    assert "Sqrt" not in accelerated
    with graphshard.Session(path, provider=provider) as session:
        _, handle = session.run(None, feed, keep=["carried"])
        assert_close(session.run(None, feed | {"x": handle}), source, feed | {"x": handle.numpy()})


@pytest.mark.full
@pytest.mark.parametrize("mesh", ["dp=2", "tp=2"])
def test_training_follows_torch(provider, mesh, tmp_path):
    module, batches = Decoder(), [Decoder.data(3, seed) for seed in range(4)]
    options = {"loss": "causal-lm", "lr": 0.01}
    expected, history = train_in_torch(module, batches, **options)
    source, path = module.export(tmp_path / "in.onnx"), tmp_path / "out.onnx"
    done = graphshard.train(source, path, data=batches, mesh=mesh, provider=provider, **options)
    np.testing.assert_allclose(curve(done.history), history, rtol=1e-3)
    assert_agrees(path, expected, batches[0])


@pytest.mark.full
def test_an_id_outside_a_split_table_is_refused(provider, tmp_path):
    source, path = Decoder().export(tmp_path / "in.onnx"), tmp_path / "out.onnx"
    graphshard.rewrite(source, path, mesh="tp=2", shard={"table": "tp,_"})
    with graphshard.Session(path, provider=provider) as session:
        with pytest.raises(InputError, match="out of range"):
            session.run(None, {"ids": [[1, 23]]})
        assert_close(session.run(None, {"ids": [[1, 22]]}), source, {"ids": [[1, 22]]})


@pytest.fixture
def on_one_rank(provider):
    ranks = open_ranks(OnDevice, mesh=Mesh("x=1"), options=Options.checked(provider=provider))
    yield ranks
    ranks.close()


@pytest.mark.full
def test_every_type_goes_to_the_device_and_back(provider, on_one_rank):
    for dtype in DTYPES.values():
        array = np.arange(1, 4).astype(dtype)
        device, back = on_one_rank.call(OnDevice.round_trip, array)
        assert (device, back.dtype, back.tobytes()) == (provider, dtype, array.tobytes())


@pytest.mark.full
def test_weights_are_uploaded_once(on_one_rank):
    assert on_one_rank.call(OnDevice.uploads_of_a_frozen_weight) == [1, 0, 0]
    assert on_one_rank.call(OnDevice.uploads_of_a_gathered_weight) == [1, 0, 0]


@pytest.mark.full
def test_only_a_failure_on_an_empty_shard_falls_back_to_the_cpu(on_one_rank):
    assert on_one_rank.call(OnDevice.sum_of_rows_after_a_failure, 0) == 0
    with pytest.raises(RunError, match="some new words"):
        on_one_rank.call(OnDevice.sum_of_rows_after_a_failure, 2)


@pytest.mark.full
def test_the_doctor_tries_the_provider(provider):
    diagnosis = graphshard.doctor(provider=provider, transport="mpi")
    assert diagnosis, str(diagnosis)
    assert diagnosis.findings[-1].subject == f"{provider} over mpi, a small model"


@pytest.mark.skipif(HAS_CUDA, reason="CUDA is installed")
def test_missing_cuda_is_an_error_with_the_install_command(monkeypatch):
    with pytest.raises(InputError, match=r"run `pip install 'onnxruntime-gpu\[cuda,cudnn\]==1"):
        Options.checked(provider="cuda")
    monkeypatch.setattr(providers.metadata, "version", lambda name: onnxruntime.__version__)
    with pytest.raises(InputError, match=r"installed over its GPU build.*--force-reinstall"):
        Options.checked(provider="cuda")


def test_cuda_sessions_get_one_stream_on_the_ranks_own_gpu(monkeypatch):
    made = []

    def driver(function, *arguments):
        if function == "cuDeviceGetCount":
            arguments[0]._obj.value = 4
        elif function == "cuDeviceGet":
            made.append(arguments[1])
        elif function == "cuStreamCreate":
            arguments[0]._obj.value = 2**40 + len(made)

    monkeypatch.setattr(cuda_driver, "_call", driver)
    monkeypatch.setattr(
        cuda_driver, "compute_stream", cache(cuda_driver.compute_stream.__wrapped__)
    )
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [providers.Cuda.ort_name])
    monkeypatch.setattr(providers, "_share_cuda_arena", lambda device_id: None)
    chosen = [providers.Cuda(7).select(onnxruntime.SessionOptions())[0][1] for _ in range(2)]
    assert chosen == 2 * [{"device_id": 3, "use_tf32": 0, "user_compute_stream": 2**40 + 1}]
    assert made == [3]


def test_missing_webgpu_is_an_error_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    monkeypatch.setattr(onnxruntime, "get_ep_devices", list)
    with pytest.raises(InputError, match="pip install onnxruntime-ep-webgpu"):
        Options.checked(provider="webgpu")
