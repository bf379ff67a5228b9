"""What went wrong on each rank, and the one error that tells the user."""

import traceback
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from graphshard.errors import AssumptionError, GraphshardError, InputError, RunError
from graphshard.runtime.comm.errors import PeerError, StalledError


class FailureKind(IntEnum):
    """Causes come before their consequences."""

    ASSUMPTION = 0
    INPUT = 1
    RUN = 2
    STALLED = 3
    PEER = 4


_KINDS = {
    AssumptionError: FailureKind.ASSUMPTION,
    InputError: FailureKind.INPUT,
    StalledError: FailureKind.STALLED,
    PeerError: FailureKind.PEER,
}


class Failure(NamedTuple):
    """Travels as JSON."""

    kind: int
    rank: int
    message: str
    trace: str

    @classmethod
    def of(cls, error: Exception, rank: int) -> "Failure":
        kind = next(
            (kind for base, kind in _KINDS.items() if isinstance(error, base)), FailureKind.RUN
        )
        if isinstance(error, GraphshardError):
            return cls(kind, rank, str(error), "")
        trace = "".join(traceback.format_exception(error))
        return cls(kind, rank, f"{type(error).__name__}: {error}", trace)


def first_cause(failures: Sequence[Failure], ranks: int) -> GraphshardError:
    cause = min(failures)
    error: GraphshardError = RunError(f"rank {cause.rank}: {cause.message}")
    if cause.kind <= FailureKind.INPUT:
        kind = InputError if cause.kind == FailureKind.INPUT else AssumptionError
        everywhere = sum(other.message == cause.message for other in failures) == ranks
        error = kind(cause.message if everywhere else f"{cause.message} (rank {cause.rank})")
    if cause.trace:
        error.add_note(cause.trace)
    return error
