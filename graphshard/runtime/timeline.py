"""When each rank ran each step, as a Chrome trace."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphshard.format.files import PathLike, atomic
from graphshard.sharding import Mesh

MAX_SPANS = 100_000  # on a rank; only a long Loop comes near


class Label(NamedTuple):
    """What a trace calls a step."""

    category: str
    name: str
    details: dict[str, Any]

    @classmethod
    def of_segment(cls, counts: Counter[str], end: str) -> "Label | None":
        """The ordinary nodes between two collectives, if there are any."""
        details = {"ops": dict(counts.most_common())}
        return cls("segment", f"segment to {end}", details) if counts else None

    @classmethod
    def of_collective(cls, op: str, carried: str, axes: Sequence[str]) -> "Label":
        name = f"{op} of {carried!r} over {'+'.join(axes)}"
        return cls("collective", name, {"op": op, "axes": list(axes)})


Span = tuple[Label, int, int, int]  # with its start, its end and the bytes of its results


class Timeline:
    """A rank's spans. The clock is the time of day, the only one that hosts share."""

    def __init__(self) -> None:
        self.recording = False
        self.spans: list[Span] = []
        self._last = 0

    def mark(self) -> None:
        self._last = time.time_ns()

    def lap(self, label: Label | None, results: Sequence[object] = ()) -> None:
        """Note the time since the last lap or mark, if that is wanted."""
        if self.recording:
            if label:
                self.add(label, self._last, results)
            self.mark()

    def add(self, label: Label, start: int, results: Sequence[object] = ()) -> None:
        """Note a span that began at `start`, in nanoseconds, and ends now."""
        if len(self.spans) < MAX_SPANS:
            size = sum(value.nbytes for value in results if isinstance(value, np.ndarray))
            self.spans.append((label, start, time.time_ns(), size))


def write_trace(path: PathLike, mesh: Mesh, spans_by_rank: Sequence[Sequence[Span]]) -> None:
    origin = min(start for spans in spans_by_rank for _, start, _, _ in spans)
    events: list[dict[str, Any]] = []
    for rank, spans in enumerate(spans_by_rank):
        place = ", ".join(f"{axis} {at}" for axis, at in mesh.coordinates(rank).items())
        track = {"pid": rank, "tid": 0}
        title = {"name": f"rank {rank} ({place})"}
        events.append({"ph": "M", "name": "process_name", "args": title, **track})
        for (category, name, details), start, end, size in sorted(spans, key=lambda s: s[1]):
            times = {"ts": (start - origin) / 1000, "dur": (end - start) / 1000}
            args = details | ({"result bytes": size} if size else {})
            events.append({"ph": "X", "cat": category, "name": name, "args": args} | times | track)
    with atomic(path) as scratch:
        scratch.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
