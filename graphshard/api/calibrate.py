"""`calibrate`: measure this machine and a transport on real ranks, as a cluster file.

It times small generated models, so what it finds includes all that a real run pays.
"""

import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphshard.api.rewrite import Progress, rewrite
from graphshard.errors import InputError
from graphshard.format.files import PathLike, check_output
from graphshard.planner.cluster import Cluster, Interconnect, Processor, read_cluster, write_cluster
from graphshard.planner.goal import checked_ranks
from graphshard.runtime.launch.cores import available_cores
from graphshard.runtime.launch.launcher import find_launcher
from graphshard.runtime.options import Options
from graphshard.runtime.session import ShardedSession

_ROUNDS = 9
_USUAL_RANKS = 2, 8
# Together the matrices outgrow a processor's caches.
_MATRICES, _WIDTH, _ROWS = 24, 1024, 128
_SUMS, _SUM_LENGTH = 128, 1 << 18
_RESOLUTION = 1e-6  # seconds; on a busy machine, a difference of two timings may be negative


def calibrate(
    output: PathLike = "cluster.toml",
    *,
    ranks: int | None = None,
    threads: int | None = None,
    provider: str | None = None,
    transport: str | None = None,
    progress: Progress | None = None,
) -> Cluster:
    """Measure `ranks` ranks on this host, and write what the planner needs to `output`.

    By default there is a rank for each core, from 2 to 8. The other options are those of Session.
    """
    progress = progress or (lambda label, done, total: None)
    check_output(output)
    if launcher := find_launcher():
        raise InputError(f"calibrate starts its own ranks: run it without {launcher.name}")
    usual = int(np.clip(len(available_cores()), *_USUAL_RANKS))
    count = usual if ranks is None else checked_ranks(ranks, least=2)
    options = Options.checked(threads=threads, provider=provider, transport=transport)
    timed = partial(_timed, count, options)
    progress("timing products", 0, 3)
    products = timed(_products(), {}, [0, 1, _ROWS])
    progress("timing nodes", 1, 3)
    alone = timed(_sums(1), {}, [1, _SUM_LENGTH])
    progress("timing collectives", 2, 3)
    together = timed(_sums(count), {"x0": "x,_"}, [1, _SUM_LENGTH])
    cluster = replace(
        _earlier(output),
        ranks_per_host=count,
        provider=options.provider,
        rank=_processor(products, alone[0]),
        within_host=_link(count, *np.subtract(together, alone) / _SUMS),
    )
    heading = (
        f"Measured with {count} ranks on one host: transport {options.transport}, "
        f"threads {options.threads or 'shared out'}.",
        "[between_hosts] is not measured: edit it to describe your network.",
    )
    write_cluster(output, cluster, heading)
    return cluster


def _earlier(path: PathLike) -> Cluster:
    """The user may have described the network in a file that is now measured again."""
    try:
        return read_cluster(path if Path(path).is_file() else None)
    except InputError:
        return Cluster()


def _processor(products: Sequence[float], small_nodes: float) -> Processor:
    """From the times of `_products` with no row, one and many, and of `_sums` with one number."""
    idle, one_row, many_rows = products
    numbers = _MATRICES * _WIDTH**2
    return Processor(
        flops=2 * numbers * (_ROWS - 1) / max(many_rows - one_row, _RESOLUTION),
        memory_bandwidth=4 * numbers / max(one_row - idle, _RESOLUTION),
        node_latency=small_nodes / (2 * _SUMS),
    )


def _link(ranks: int, short: float, long: float) -> Interconnect:
    """The link on which an AllReduce of one number, and of many, takes these times."""

    def seconds(link: Interconnect, size: int) -> float:
        return Cluster(ranks, within_host=link).seconds("AllReduce", {"x": ranks}, "x", size)

    rounds, received = seconds(Interconnect(1, 1), 0), seconds(Interconnect(0, 1), 4 * _SUM_LENGTH)
    latency, flowing = (float(max(each, _RESOLUTION)) for each in (short, long - short))
    return Interconnect(latency / rounds, received / flowing)


def _timed(
    ranks: int,
    options: Options,
    model: onnx.ModelProto,
    shard: Mapping[str, str],
    lengths: Sequence[int],
) -> list[float]:
    """The median time of a run at each length, which an empty input tells the model."""
    keywords: dict[str, Any] = {k: vars(options)[k] for k in ("threads", "provider", "transport")}
    with tempfile.TemporaryDirectory(prefix="graphshard-") as folder:
        source, sharded = Path(folder, "in.onnx"), Path(folder, "out.onnx")
        onnx.save(model, source)
        rewrite(source, sharded, mesh={"x": ranks}, shard=shard)
        with ShardedSession(sharded, **keywords) as session:

            def seconds(length: int) -> float:
                feed = {"length": np.empty((0, length), np.float32)}
                start = time.perf_counter()
                session.run(None, feed)
                return time.perf_counter() - start

            # A median ignores the first run at a length, which allocates.
            return [statistics.median(map(seconds, [n] * _ROUNDS)) for n in lengths]


def _products() -> onnx.ModelProto:
    """`length` rows through a chain of matrices."""
    chain = " ".join(f"x{n + 1} = MatMul (x{n}, w{n})" for n in range(_MATRICES))
    model = _model("n, width", f"{chain} y = ReduceSum (x{_MATRICES})", _WIDTH)
    random = np.random.default_rng(0)
    for n in range(_MATRICES):
        matrix = random.random((_WIDTH, _WIDTH), np.float32) * (2 / _WIDTH)
        model.graph.initializer.append(onnx.numpy_helper.from_array(matrix, f"w{n}"))
    return model


def _sums(rows: int) -> onnx.ModelProto:
    """A chain of sums over `rows` rows of `length`. With split rows, each is a collective."""
    chain = " ".join(
        f"s{n} = ReduceSum (x{n}, first) x{n + 1} = Min (x{n}, s{n})" for n in range(_SUMS)
    )
    return _model("width, n", f"{chain} y = ReduceSum (x{_SUMS})", rows)


def _model(shape: str, body: str, width: int) -> onnx.ModelProto:
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        g (float[empty, length] length) => (float[1, 1] y)
        <float one = {{1}}, int64[1] first = {{0}}, int64[1] width = {{{width}}}> {{
            n = Shape <start = 1> (length)
            shape = Concat <axis = 0> ({shape})
            x0 = Expand (one, shape)
            {body}
        }}""")
