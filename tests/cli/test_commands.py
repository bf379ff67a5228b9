import json
import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from tests.format.handmade import run_stock

PLAN = "--mesh", "x=2", "--shard", "up=_,x", "--shard", "down=x,_"


@pytest.fixture
def python(folder, pytestconfig):
    def run(*args, **streams):
        env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "TERM": "xterm"}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.run([sys.executable, *args], env=env, text=True, timeout=120, **streams)

    return run


def test_the_main_job(cli):
    rewritten = cli("rewrite", "in.onnx", "out [é].onnx", *PLAN, "--dim", "batch=3")
    assert (rewritten.status, rewritten.err) == (0, "")
    assert "wrote out [é].onnx" in rewritten.out
    assert "1 AllReduce over x" in rewritten.out

    report = json.loads(cli("explain", "out [é].onnx", "--json", "--inputs", "in.npz").out)
    assert [2 * rank["weight_bytes"] for rank in report["ranks"]] == [report["weight_bytes"]] * 2
    assert [(each["value"], each["bytes"]) for each in report["collectives"]] == [("y", 3 * 32 * 4)]
    assert "[32, 64:x]" in cli("explain", "out [é].onnx").out

    assert cli("run", "out [é].onnx", "--inputs", "in.npz", "--outputs", "out.npz").status == 0
    assert cli("unroll", "out [é].onnx", "plain.onnx").status == 0
    (expected,) = run_stock("in.onnx", **np.load("in.npz"))
    for actual in np.load("out.npz")["y"], *run_stock("plain.onnx", **np.load("in.npz")):
        assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
    assert cli("verify", "in.onnx", "out [é].onnx", "--threads", 1).status == 0


def test_with_no_plan_it_says_what_it_chose(cli):
    result = cli("rewrite", "in.onnx", "out.onnx")
    assert result.status == 0
    assert "tp=2" in result.err


def test_a_difference_exits_with_1(cli):
    model = onnx.load("in.onnx")
    model.graph.node[1].op_type = "Tanh"
    onnx.save(model, "other.onnx")
    assert cli("diff", "in.onnx", "in.onnx").status == 0
    result = cli("diff", "in.onnx", "other.onnx")
    assert result.status == 1
    assert "-active = Relu(wide)\n+active = Tanh(wide)\n" in result.out

    cli("rewrite", "other.onnx", "out.onnx", *PLAN)
    result = cli("verify", "in.onnx", "out.onnx")
    assert result.status == 1
    assert "the first value that differs is 'active'" in result.out


def test_version(cli):
    assert cli("--version").out == f"graphshard {version('graphshard')}\n"


def test_help_imports_nothing_heavy(python):
    result = python("-X", "importtime", "-m", "graphshard", "rewrite", "--help")
    assert "--mesh" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "rich"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_weights_are_written_leaves_the_earlier_model(cli, python, folder, number):
    cli("rewrite", "in.onnx", "out.onnx", *PLAN)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    script = f"""
import signal, zlib, graphshard.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
zlib.crc32 = lambda *_: signal.raise_signal({number})
graphshard.cli.main()
"""
    result = python("-c", script, "rewrite", "in.onnx", "out.onnx", "--mesh", "tp=4")
    assert (result.returncode, result.stderr) == (128 + number, "")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_closed_pipe_is_quiet(python):
    reader, writer = os.pipe()
    os.close(reader)
    result = python("-m", "graphshard", "diff", "in.onnx", "in.onnx", stdout=writer)
    os.close(writer)
    assert result.stderr == ""


def read_to_the_end(screen):
    shown = b""
    with os.fdopen(screen, "rb", 0) as file, suppress(OSError):  # how a terminal says EOF
        while piece := file.read(1 << 16):
            shown += piece
    return shown


def test_progress_goes_to_a_terminal_and_not_into_the_result(python):
    screen, terminal = pty.openpty()
    with ThreadPoolExecutor() as reader:  # an unread terminal fills up, and stops the command
        shown = reader.submit(read_to_the_end, screen)
        try:
            result = python("-m", "graphshard", "diff", "in.onnx", "in.onnx", stderr=terminal)
        finally:
            os.close(terminal)
    assert b"comparing" in shown.result()
    assert result.stdout == "the graphs are the same\n"
