"""The arguments and flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, Option

from graphshard.errors import InputError

Command = Callable[..., None]

Source = Annotated[Path, Argument(metavar="IN", help="An ONNX model.")]
Sharded = Annotated[Path, Argument(metavar="OUT", help="A sharded model, as rewrite writes it.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


class Flag(NamedTuple):
    """A flag that goes straight to a keyword of the command's function, after `read`."""

    keyword: str
    kind: Any
    metavar: str | None
    help: str
    read: Callable[[Any], Any] = lambda given: given
    spelling: str | None = None  # if it is not the keyword's

    def parameter(self) -> inspect.Parameter:
        name = self.spelling or f"--{self.keyword.replace('_', '-')}"
        option = Option(name, metavar=self.metavar, help=self.help, case_sensitive=False)
        return inspect.Parameter(
            self.keyword,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if self.kind is bool else None,
            annotation=Annotated[self.kind, option],
        )


def takes(*flags: Flag) -> Callable[[Command], Command]:
    """Give a command these flags after its own. They reach it in its last parameter, `**shared`."""

    def add(command: Command) -> Command:
        @functools.wraps(command)
        def read_and_call(**given: Any) -> None:
            command(**given | {flag.keyword: flag.read(given[flag.keyword]) for flag in flags})

        *own, _ = inspect.signature(command, eval_str=True).parameters.values()
        vars(read_and_call)["__signature__"] = inspect.Signature(
            [*own, *(flag.parameter() for flag in flags)]
        )
        return read_and_call

    return add


def _joined(entries: list[str] | None) -> str | None:
    return ",".join(entries) if entries else None


def _dims(entries: list[str] | None) -> dict[str, int]:
    """
    >>> _dims(["batch=8, seq = 128", "past=0"])
    {'batch': 8, 'seq': 128, 'past': 0}
    """
    dims: dict[str, int] = {}
    for entry in filter(str.strip, ",".join(entries or []).split(",")):
        match = re.fullmatch(r"\s*(.+?)\s*=\s*(\d{1,18})\s*", entry)
        if not match:
            raise InputError(f"bad --dim {entry.strip()!r}: write NAME=SIZE, as in --dim batch=8")
        if dims.setdefault(match[1], int(match[2])) != int(match[2]):
            raise InputError(f"--dim gives {match[1]!r} two sizes: give it one")
    return dims


PLAN = (
    Flag("mesh", list[str], "AXIS=N,...", "The mesh, such as dp=2,tp=2.", _joined),
    Flag("shard", list[str], "NAME=SPEC", "Split a value, such as 'x=dp,_'. Repeatable."),
    Flag("plan", Path, "FILE", "A TOML file with [mesh] and [shard]."),
    Flag(
        "cp_attention", Literal["gather", "all-to-all", "ring"], None, "How attention crosses cp."
    ),
)
STRICT = Flag("strict", bool, None, "Make any fallback an error.")
DUMP = Flag("dump", Path, "DIR", "Write the graph after each pass.")
RULES = Flag("rules", Path, "FILE", "A Python file with rules for custom ops.")

CLUSTER = Flag("cluster", Path, "FILE", "The machines, as calibrate writes them.")
PLANNER = (
    Flag("ranks", int, "N", "Let the planner choose a mesh of N ranks."),
    Flag("memory", str, "SIZE", "The most that a rank may have resident, as in 4GB."),
    CLUSTER,
    Flag("save_plan", Path, "FILE", "Write the planner's choice as a plan."),
)
OBJECTIVE = Flag("objective", Literal["latency", "throughput"], None, "What the planner aims for.")

DIMS = Flag(
    "dims", list[str], "NAME=N", "A dynamic size, such as batch=8. Repeatable.", _dims, "--dim"
)
SIZES = DIMS, Flag("inputs", Path, "FILE", "Take dynamic sizes from these inputs.")

PROVIDER = Flag("provider", Literal["cpu", "cuda", "webgpu"], None, "Where ranks compute.")
TRANSPORT = Flag("transport", Literal["mpi", "torch"], None, "How ranks communicate.")
THREADS = Flag("threads", int, "N", "Threads for each rank.")
TIMEOUT = Flag("timeout", float, "SECONDS", "How long a rank waits for others.")
HOSTFILE = Flag("hostfile", Path, "FILE", "Start the ranks on these hosts.")
CUSTOM_OPS = Flag("custom_ops", list[Path], "LIBRARY", "Custom ops for the ranks. Repeatable.")
RUNTIME = PROVIDER, TRANSPORT, THREADS, TIMEOUT, HOSTFILE, CUSTOM_OPS
