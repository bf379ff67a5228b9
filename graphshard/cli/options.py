"""The arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from graphshard.errors import InputError

Source = Annotated[Path, Argument(metavar="IN", help="An ONNX model.")]
Sharded = Annotated[Path, Argument(metavar="OUT", help="A sharded model, as rewrite writes it.")]

# PLAN
MeshOption = Annotated[
    list[str] | None, Option("--mesh", metavar="AXIS=N,...", help="The mesh, such as dp=2,tp=2.")
]
ShardOption = Annotated[
    list[str] | None,
    Option("--shard", metavar="NAME=SPEC", help="Split a value, such as 'x=dp,_'. Repeatable."),
]
PlanOption = Annotated[
    Path | None, Option("--plan", metavar="FILE", help="A TOML file with [mesh] and [shard].")
]
StrictOption = Annotated[bool, Option("--strict", help="Make any fallback an error.")]
AttentionOption = Annotated[
    Literal["gather", "all-to-all", "ring"] | None,
    Option("--cp-attention", case_sensitive=False, help="How attention crosses the cp axis."),
]
RulesOption = Annotated[
    Path | None, Option("--rules", metavar="FILE", help="A Python file with rules for custom ops.")
]

# The planner
RanksOption = Annotated[
    int | None, Option("--ranks", metavar="N", help="Let the planner choose a mesh of N ranks.")
]
MemoryOption = Annotated[
    str | None, Option("--memory", metavar="SIZE", help="The most that a rank may hold, as in 4GB.")
]
ObjectiveOption = Annotated[
    Literal["latency", "throughput"] | None,
    Option("--objective", case_sensitive=False, help="What the planner aims for."),
]
ClusterOption = Annotated[
    Path | None, Option("--cluster", metavar="FILE", help="The machines, as calibrate writes them.")
]
SavePlanOption = Annotated[
    Path | None, Option("--save-plan", metavar="FILE", help="Write the planner's choice as a plan.")
]

# Sizes
DimOption = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=N", help="A dynamic size, such as batch=8. Repeatable."),
]
SizesOption = Annotated[
    Path | None, Option("--inputs", metavar="FILE", help="Take dynamic sizes from these inputs.")
]

# Ranks
TransportOption = Annotated[
    Literal["mpi", "torch"] | None,
    Option("--transport", case_sensitive=False, help="How ranks communicate."),
]
ProviderOption = Annotated[
    Literal["cpu", "cuda", "webgpu"] | None,
    Option("--provider", case_sensitive=False, help="Where ranks compute."),
]
ThreadsOption = Annotated[
    int | None, Option("--threads", metavar="N", help="Threads for each rank.")
]
TimeoutOption = Annotated[
    float | None, Option("--timeout", metavar="SECONDS", help="How long a rank waits for others.")
]
HostfileOption = Annotated[
    Path | None, Option("--hostfile", metavar="FILE", help="Start the ranks on these hosts.")
]

JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_dims(entries: list[str] | None) -> dict[str, int]:
    """
    >>> parse_dims(["batch=8, seq = 128", "past=0"])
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
