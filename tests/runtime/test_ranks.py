"""The life of ranks that graphshard starts: their link, their failures and their end."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from graphshard import Mesh, RunError
from graphshard.runtime.launch import cores
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.ranks import open_ranks
from graphshard.runtime.wire.link import Listener
from tests.runtime.residents import Probe
from tests.runtime.samples import ROOT, TRANSPORTS, all_end


def start(**options):
    return open_ranks(Probe, mesh=Mesh("x=2"), options=Options.checked(**options))


def processes(ranks):
    return [pid for pair in ranks.call(Probe.processes) for pid in pair]


def listening_addresses(pids):
    sockets = {fd.resolve().name for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


def cpu_ticks(pids):
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ranks_are_private_idle_and_leave_nothing_behind(transport, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    hostfile = tmp_path_factory.mktemp("hosts") / "here"
    hostfile.write_text("localhost:2")
    ranks = start(transport=transport, threads=2, hostfile=hostfile)
    pids = [*processes(ranks), ranks._job._mpiexec.pid]
    assert ranks.call(Probe.total, ["x"]) == [1]
    assert listening_addresses([*pids, os.getpid()]) <= {"0100007F"}
    assert all(entry.stat().st_mode & 0o077 == 0 for entry in folder.iterdir())
    maps = Path(f"/proc/{pids[0]}/maps").read_text().splitlines()
    assert all(line.endswith("(deleted)") for line in maps if "/dev/shm/" in line)

    message = {"big": np.arange(1 << 20), 3: [None, "é", np.ones((0, 2), ml_dtypes.bfloat16)]}
    np.testing.assert_equal(ranks.call(Probe.echo, message), message)
    time.sleep(0.2)
    before = cpu_ticks(pids)
    time.sleep(0.5)
    assert cpu_ticks(pids) - before <= 2

    del ranks
    assert all_end(pids, 0)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("misdeed", "message"),
    [
        ("raises", r"^rank 1: ZeroDivisionError: oops$"),
        ("dies", r"^rank 1 was killed by SIGKILL\n\[1\] last words$"),
        ("stalls", r"^rank 0: the AllReduce of 'x' over x has waited 3 s for the other ranks"),
    ],
)
def test_a_failure_on_one_rank_ends_all(transport, misdeed, message):
    ranks = start(transport=transport, timeout=3 if misdeed == "stalls" else None)
    pids = processes(ranks)
    assert ranks.call(Probe.total, ["x"]) == [1]
    began = time.monotonic()
    with pytest.raises(RunError) as caught:
        ranks.call(Probe.total, ["x"], 1, misdeed)
    assert re.search(message, str(caught.value))
    assert all_end(pids, 0)
    assert time.monotonic() - began < 10
    assert ranks.closed


@pytest.mark.full
def test_ctrl_c_ends_the_ranks():
    ranks = start()
    pids = processes(ranks)
    main = threading.main_thread().ident
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.5, signal.pthread_kill, [main, signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            ranks.call(Probe.total, ["x"], 1, "stalls")
    finally:
        signal.signal(signal.SIGINT, before)
    assert all_end(pids, 0)


def test_busy_ranks_end_when_the_caller_is_killed_though_its_fork_lives():
    script = """if True:
        import json, os, sys
        from tests.runtime.test_ranks import processes, start
        ranks = start()
        pids = [*processes(ranks), ranks._job._mpiexec.pid]
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
        print(json.dumps([pids, str(ranks._job._folder)]), flush=True)
        ranks.call(Probe.total, ["x"], 1, "stalls")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as caller:
        pids, folder = json.loads(caller.stdout.readline())
        time.sleep(0.2)
        caller.send_signal(signal.SIGKILL)
        assert all_end(pids)
        assert not Path(folder).exists()


def test_a_large_reply_reaches_a_thread_that_outlives_the_main_one():
    script = """if True:
        import threading, numpy as np
        from tests.runtime.test_ranks import Probe, start
        ranks = start()
        def late():
            threading.main_thread().join()
            print(ranks.call(Probe.echo, np.arange(1 << 20))[-1])
        threading.Thread(target=late).start()
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == f"{(1 << 20) - 1}\n", done.stderr


@pytest.mark.full
def test_python_does_not_shut_down_while_a_thread_of_torch_holds_an_array():
    script = """if True:
        import atexit, threading, numpy as np
        atexit.register(lambda: print(len(held)))
        from graphshard.runtime.comm import torch_transport
        torch_transport._LOAN_SECONDS = 600
        held = [torch_transport._tensor(np.ones(3))[1:]]
        late = threading.Timer(1, held.clear)
        late.daemon = True
        late.start()
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "0\n", done.stderr


def test_a_listener_admits_only_who_has_its_token():
    listener = Listener("127.0.0.1")
    address, token = json.loads(listener.invitation)
    for offered, admitted in ("0" * len(token), False), (token, True):
        with socket.create_connection(tuple(address)) as client:
            client.sendall(offered.encode() + (2).to_bytes(8) + b"{}")
            assert bool(listener.accept(5)) == admitted
    listener.close()


@pytest.mark.parametrize(
    ("on_host", "threads", "pinned"),
    [
        (2 * [[[0, 4], [1, 5], [2, 6], [3, 7]]], 2, [2, 6, 3, 7]),
        (2 * [[[0], [1], [2]]], 1, None),  # a core to spare
        (4 * [[[0], [1]]], 1, None),  # too few cores
        ([[[0], [1]], [[2], [3]]], 2, None),  # a launcher has bound the ranks
    ],
)
def test_ranks_share_the_cores_and_are_pinned_only_if_they_fill_them(
    monkeypatch, on_host, threads, pinned
):
    calls = []
    monkeypatch.setattr(cores, "_quota", lambda: 64)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: calls.append(cpus))
    monkeypatch.setattr(os, "sched_setscheduler", lambda _, policy, __: calls.append(policy))
    assert cores.default_threads(on_host[1], on_host) == threads
    cores.pin(on_host, 1, threads)
    assert calls == ([pinned, os.SCHED_BATCH] if pinned else [])
