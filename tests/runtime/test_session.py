import gc
import json
import os
import shutil
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest

import graphshard
from graphshard import InputError, RunError, Session
from graphshard.format.manifest import Boundary
from graphshard.runtime.arrays import read_arrays
from tests.format.handmade import parse
from tests.runtime.residents import Counting
from tests.runtime.samples import (
    TOO_LONG,
    check_decoder,
    decoder_feed,
    save_decoder,
    save_unweighted,
    spec,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("a földer") / "out.onnx")


@pytest.fixture(scope="module")
def session(path):
    with Session(path, threads=1) as session:
        yield session


@pytest.mark.parametrize("ids", [[4, -1, 7], [3], [1, 2, 3, 4], []])
def test_uneven_and_empty_shards(session, ids):
    feed = decoder_feed(ids)
    check_decoder(session.run(None, feed), feed)


def test_outputs_come_in_the_order_asked_for(session):
    feed = decoder_feed([1, 2])
    check_decoder(session.run(["present", "y"], feed)[::-1], feed)


def test_inputs_as_people_give_them(session):
    feed = decoder_feed([1, 2, 3])
    odd = {"ids": [1, 2, 3], "past": np.asfortranarray(feed["past"]).astype(">f4")}
    check_decoder(session.run(None, odd), feed)


def test_describes_the_models_own_inputs_and_outputs(session):
    assert [(a.name, a.type, a.shape) for a in session.get_inputs()] == [
        ("ids", "tensor(int64)", ["b"]),
        ("past", "tensor(float)", ["b", "t", 64]),
    ]
    assert [a.name for a in session.get_outputs()] == ["y", "present"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"idz": 1}, "no input 'idz'; did you mean 'ids'"),
        ({"ids": np.ones(2, np.int32)}, "'ids' must be int64, not int32"),
        ({"ids": [0.5, 1]}, "'ids' must be int64, not float64"),
        ({"ids": [[1], [1, 2]]}, "'ids' is not an array"),
        ({"ids": [[1, 2]]}, r"'ids' must have shape \[b\], not \[1, 2\]"),
        ({"past": np.ones((2, 1, 5), np.float32)}, r"must have shape \[b, t, 64\]"),
        ({"ids": [1, 2, 3]}, r"dimension 0 must be 3 \(b\), as 'ids' has shape \[3\]"),
        ({"past": np.ones((2, 9, 64), np.float32)}, f"requires that {TOO_LONG}$"),
        ({"ids": [1, 50]}, r"out of range at Gather node 'lookup'.*idx=50.*\(rank 1\)"),
        ({"ids": [-51, 1]}, r"idx=-51.*\(rank 0\)"),
    ],
)
def test_bad_input_leaves_the_session_and_its_handles_usable(session, change, message):
    feed = decoder_feed([1, 2])
    y, handle = session.run(None, feed, keep=["present"])
    with pytest.raises(InputError, match=message):
        session.run(None, feed | change)
    check_decoder([y, handle.numpy()], feed)
    check_decoder(session.run(None, feed), feed)


def test_bad_names(session):
    feed = decoder_feed([1])
    with pytest.raises(InputError, match="missing: 'past'"):
        session.run(None, {"ids": [1]})
    with pytest.raises(InputError, match="no output 'presents'"):
        session.run(["presents"], feed)
    with pytest.raises(InputError, match="names no output"):
        session.run(None, feed, keep=["cache.*"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "--threads is 0"),
        ({"timeout": float("nan")}, "--timeout is nan"),
        ({"provider": "tpu"}, "choose one of cpu, cuda, webgpu"),
        ({"transport": "tcp"}, "choose one of mpi, torch"),
        ({"hostfile": "absent"}, "cannot read the hostfile absent"),
    ],
)
def test_bad_options(path, options, message):
    with pytest.raises(InputError, match=message):
        Session(path, **options)


def test_an_endless_timeout(path):
    with Session(path, threads=1, timeout=float("inf")) as session:
        check_decoder(session.run(None, decoder_feed([1])), decoder_feed([1]))


def test_handles_carry_a_cache_from_run_to_run(session):
    feed = decoder_feed([5, 6, 7], length=0)
    past = feed["past"]
    for _ in range(3):
        y, past = session.run(None, feed | {"past": past}, keep=["pres*"])
        whole = past.numpy()
        check_decoder([y, whole], feed)
        assert past.shape == whole.shape
        feed["past"] = whole
    with pytest.raises(InputError, match="dimension 0 must be 1"):
        session.run(None, {"ids": [1], "past": past})
    with pytest.raises(InputError, match=r"must be tensor\(int64\), not tensor\(float\)"):
        session.run(None, {"ids": past, "past": past})


def test_a_handle_of_another_layout_or_for_an_input_that_is_also_used_whole(tmp_path, session):
    text = """
    g (float[2, 2] rows, float[2, 2] columns, float[2, 2] both, int64[1] coordinate_x)
        => (float[2, 2] y) <int64[1] one = {1}, int64[2] counts = {1, 1}, int64[2] size = {2, 2}> {
        stop = Add(coordinate_x, one)
        r = ai.graphshard.Scatter <axes = ["x"], dim = 0> (rows, coordinate_x, stop)
        c = ai.graphshard.Scatter <axes = ["x"], dim = 1> (columns, coordinate_x, stop)
        b = ai.graphshard.Scatter <axes = ["x"], dim = 0> (both, coordinate_x, stop)
        t = Transpose(c)
        p = MatMul(b, both)
        s = Sum(r, t, p)
        y = ai.graphshard.AllGather <axes = ["x"], dim = 0> (s, counts)
    }"""
    by_rows, by_columns = spec("x,_", 2, 2), spec("_,x", 2, 2)
    inputs = [("rows", by_rows, "r"), ("columns", by_columns, "c"), ("both", by_rows, "b")]
    path = save_unweighted(
        tmp_path / "out.onnx",
        text,
        inputs=[Boundary(*entry) for entry in inputs],
        outputs=[Boundary("y", by_rows, "s", "size")],
    )
    x = np.array([[1, 2], [3, 5]], np.float32)
    names = ["rows", "columns", "both"]
    with Session(path, threads=2) as other:
        (handle,) = other.run(None, dict.fromkeys(names, x), keep=["y"])
        y = x + x.T + x @ x
        np.testing.assert_array_equal(
            other.run(None, dict.fromkeys(names, handle)), [y + y.T + y @ y]
        )
        (foreign,) = session.run(["y"], decoder_feed([1]), keep=["y"])
        with pytest.raises(InputError, match="another Session's"):
            other.run(None, dict.fromkeys(names, foreign))
    with pytest.raises(InputError, match="closed"):
        other.run(None, dict.fromkeys(names, x))


def test_handles_are_freed_by_the_next_run_or_with_the_last_of_them(path, monkeypatch):
    monkeypatch.setattr("graphshard.runtime.session.Inference", Counting)
    with Session(path, threads=1) as session:
        handles = [session.run(["y"], decoder_feed([1]), keep=["y"]) for _ in range(3)]
        del handles[0]
        session.run(None, decoder_feed([1]))
        assert session._ranks.call(Counting.count) == 2
        handles.clear()
        assert session._ranks.call(Counting.count) == 0


def test_an_output_is_freed_without_the_garbage_collector(session):
    gc.disable()
    try:
        (present,) = session.run(["present"], decoder_feed([1] * 2001))
        gone = weakref.ref(present)
        del present
        assert gone() is None
    finally:
        gc.enable()


def test_a_profile_shows_every_ranks_steps_in_order(session, path, tmp_path):
    feed = decoder_feed([1, 2, 3])
    check_decoder(session.run(None, feed, profile=tmp_path / "trace.json"), feed)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == ["rank 0 (x 0)", "rank 1 (x 1)"]
    for rank in 0, 1:
        whole, *steps = (e for e in events if e["ph"] == "X" and e["pid"] == rank)
        gathers = {e["name"]: e["args"]["result bytes"] for e in steps if e["cat"] == "collective"}
        assert gathers == {
            "AllGather of 'up' over x": 32 * 64 * 4,
            "AllGather of 'y_shard' over x": 3 * 64 * 4,
        }
        assert sum(e["args"]["ops"].get("MatMul", 0) for e in steps if e["cat"] == "segment") == 1
        times = [moment for e in steps for moment in (e["ts"], e["ts"] + e["dur"])]
        times = np.round([whole["ts"], *times, whole["ts"] + whole["dur"]], 3).tolist()
        assert times == sorted(times)
    with pytest.raises(InputError, match="same file"):
        session.run(None, feed, profile=path)
    with pytest.raises(InputError, match="same file"):
        graphshard.run(path, feed, tmp_path / "new", profile=tmp_path / "new")


def test_large_outputs_come_straight_from_their_shards(tmp_path):
    text = """
    g (float[a, b, 3] x) => (float[a, b, 3] y, float[b, a, 3] z) {
        y = Neg(x)
        z = Transpose <perm = [1, 0, 2]> (y)
    }"""
    model = parse(text)
    del model.opset_import[1]
    source, path = tmp_path / "in.onnx", tmp_path / "out.onnx"
    source.write_bytes(model.SerializeToString())
    graphshard.rewrite(source, path, mesh="copies=2,p=2", shard={"x": "_,p,_"})
    with Session(path, threads=1) as session:
        for shape in (301, 301, 3), (2, 100_001, 3), (100_000, 1, 3), (40, 20_001, 3), (2, 3, 3):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            y, z = session.run(None, {"x": x})
            np.testing.assert_array_equal(y, -x)
            np.testing.assert_array_equal(z, -x.transpose(1, 0, 2))


@pytest.mark.full
def test_a_dead_rank_raises_and_the_next_run_starts_anew(path):
    feed = decoder_feed([1, 2])
    with Session(path, threads=1) as session:
        _, handle = session.run(None, feed, keep=["present"])
        os.kill(rank_processes(session)[1], signal.SIGKILL)
        with pytest.raises(RunError, match="rank 1 was killed by SIGKILL"):
            session.run(None, feed)
        with pytest.raises(InputError, match="was lost"):
            session.run(None, feed | {"past": handle})
        check_decoder(session.run(None, feed), feed)


def rank_processes(session):
    def children(pid):
        return map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())

    return [
        pid for keeper in children(session._ranks._job._mpiexec.pid) for pid in children(keeper)
    ]


@pytest.mark.full
def test_a_missing_weight_file_is_named(path, tmp_path):
    folder = shutil.copytree(path.parent, tmp_path / "copy")
    next(folder.glob("*.x-1.safetensors")).unlink()
    with pytest.raises(InputError, match=r"cannot read the weight file .*x-1.* \(rank 1\)"):
        Session(folder / path.name)


def test_run_reads_and_writes_files_with_linked_weights_and_nothing_on_path(
    path, tmp_path, monkeypatch
):
    for file in path.parent.iterdir():
        (tmp_path / file.name).symlink_to(file)
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    feed = decoder_feed([9, 8, 7])
    np.savez("in.npz", **feed)
    results = graphshard.run(path.name, "in.npz", "out.npz")
    check_decoder(results.values(), feed)
    check_decoder(read_arrays("out.npz").values(), feed)
    with pytest.raises(InputError, match="same file"):
        graphshard.run(path.name, "in.npz", "in.npz")
