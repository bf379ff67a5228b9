"""`doctor`: try this machine's providers and transports on real ranks."""

import itertools
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

from graphshard.api.rewrite import Progress, rewrite
from graphshard.errors import GraphshardError, RunError
from graphshard.planner.goal import checked_ranks
from graphshard.runtime import cuda_driver
from graphshard.runtime.checkup import COLLECTIVES, Checkup
from graphshard.runtime.launch.launcher import find_launcher
from graphshard.runtime.launch.mpi import find_mpi
from graphshard.runtime.options import TRANSPORTS, Options, checked_choice, choose_transport
from graphshard.runtime.providers import PROVIDERS, Cuda, Provider
from graphshard.runtime.rpc.ranks import open_ranks
from graphshard.runtime.session import run
from graphshard.sharding import Mesh

Status = Literal["ok", "absent", "FAILED"]
_TIMEOUT = 60  # seconds; nothing here takes long, and a hang is a finding
_TOLERANCE = 1e-4  # of the largest output
_MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
g (float[batch, 32] x) => (float[batch, 32] y) {
    wide = MatMul (x, up)  positive = Relu (wide)  narrow = MatMul (positive, down)
    y = Add (x, narrow)
}"""


class Finding(NamedTuple):
    subject: str
    status: Status
    detail: str

    def __str__(self) -> str:
        line = f"{self.status:8}{self.subject}" + (f": {self.detail}" if self.detail else "")
        return line.replace("\n", "\n" + 10 * " ")


@dataclass(frozen=True)
class Diagnosis:
    """True if no check has failed."""

    findings: list[Finding]

    def __bool__(self) -> bool:
        return all(finding.status != "FAILED" for finding in self.findings)

    def __str__(self) -> str:
        heading = (
            f"graphshard {metadata.version('graphshard')}, onnxruntime {ort.__version__}, "
            f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
        )
        statuses = [finding.status for finding in self.findings]
        verdict = f"{statuses.count('ok')} checks passed, {statuses.count('FAILED')} failed"
        return "\n".join([heading, *map(str, self.findings), verdict])


def doctor(
    *,
    ranks: int | None = None,
    provider: str | None = None,
    transport: str | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> Diagnosis:
    """Run each collective and a small model on `ranks` ranks, by default two.

    It tries each provider on each transport that is installed, or those named, which must be.
    Under a launcher it joins the ranks, and tries what a Session would use.
    """
    launcher = find_launcher()
    size = checked_ranks(ranks, least=1) if ranks is not None else launcher.size if launcher else 2
    timeout = Options.checked(timeout=_TIMEOUT if timeout is None else timeout).timeout
    if launcher:
        provider = provider or Provider.name
        transport = transport or choose_transport(None, provider)
    providers = [checked_choice("--provider", provider, PROVIDERS)] if provider else list(PROVIDERS)
    transports = [checked_choice("--transport", transport, TRANSPORTS)] if transport else TRANSPORTS
    findings, usable = [], set()
    for kind, names, named, describe in (
        ("provider", providers, provider, _describe_provider),
        ("transport", transports, transport, _describe_transport),
    ):
        for name in names:
            needed = named or name in (Provider.name, "mpi")
            findings.append(_find(f"{kind} {name}", partial(describe, name), bool(needed)))
            if findings[-1].status == "ok":
                usable.add(name)
    pairs = [pair for pair in itertools.product(providers, transports) if usable.issuperset(pair)]
    for done, (provider, used) in enumerate(pairs):
        label = f"{provider} over {used}"
        if progress:
            progress(f"trying {label}", done, len(pairs))
        if (provider, used) == (Cuda.name, "torch") and not transport and _lacks_gpus(size):
            findings.append(Finding(label, "absent", f"NCCL needs {size} GPUs for {size} ranks"))
        else:
            options = Options.checked(provider=provider, transport=used, timeout=timeout)
            findings += _try_ranks(label, Mesh({"x": size}), options)
    return Diagnosis(findings)


def _find(subject: str, check: Callable[[], str], needed: bool = True) -> Finding:
    try:
        return Finding(subject, "ok", check())
    except GraphshardError as error:
        return Finding(subject, "FAILED" if needed else "absent", str(error))


def _lacks_gpus(ranks: int) -> bool:
    return cuda_driver.count_devices() < ranks


def _describe_provider(name: str) -> str:
    PROVIDERS[name]()
    return f"{cuda_driver.count_devices()} GPUs" if name == Cuda.name else ""


def _describe_transport(name: str) -> str:
    if choose_transport(name, None) == "torch":
        return f"torch {metadata.version('torch')}"
    return f"{find_mpi().vendor} at {find_mpi().path}"


def _try_ranks(label: str, mesh: Mesh, options: Options) -> Iterator[Finding]:
    try:
        with closing(open_ranks(Checkup, mesh=mesh, options=options)) as ranks:
            hosts = ", ".join(dict.fromkeys(ranks.call(Checkup.hosts)))
            yield Finding(label, "ok", f"{mesh.size} ranks on {hosts}")

            def check(op: str) -> str:
                if faults := ranks.call(Checkup.faults, op):
                    raise RunError(faults[0])
                return ""

            for op in COLLECTIVES:
                yield _find(f"{label}, {op}", partial(check, op))
                if ranks.closed:
                    return
    except GraphshardError as error:
        yield Finding(label, "FAILED", str(error))
        return
    yield _find(f"{label}, a small model", partial(_try_model, mesh, options))


def _try_model(mesh: Mesh, options: Options) -> str:
    """Under a launcher each rank writes its own copy, so hosts need share no folder."""
    random, model = np.random.default_rng(0), onnx.parser.parse_model(_MODEL)
    for name, shape in ("up", (32, 8 * mesh.size)), ("down", (8 * mesh.size, 32)):
        weight = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    feed = {"x": random.standard_normal((3, 32), np.float32)}
    keywords = {name: vars(options)[name] for name in ("provider", "transport", "timeout")}
    with tempfile.TemporaryDirectory(prefix="graphshard-") as folder:
        source, sharded = Path(folder, "in.onnx"), Path(folder, "out.onnx")
        onnx.save(model, source)
        rewrite(source, sharded, mesh=dict(mesh), shard={"up": "_,x", "down": "x,_"})
        found = run(sharded, feed, **keywords)["y"]
        (expected,) = ort.InferenceSession(source, providers=[Provider.ort_name]).run(None, feed)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    if not error <= _TOLERANCE:
        raise RunError(f"it differs from onnxruntime by {error:.1e} of its largest output")
    return "agrees with onnxruntime"
