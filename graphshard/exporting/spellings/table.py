"""A spelling takes its function's arguments, and returns None where that is good enough."""

from collections.abc import Callable
from typing import Any

Spelling = Callable[..., Any]
#: Those that correct a result.
RESULTS: dict[Any, Spelling] = {}
#: Those that correct only a gradient, mostly at a kink or a tie. Inference does without them.
GRADIENTS: dict[Any, Spelling] = {}


def spells(table: dict[Any, Spelling], *functions: Any) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        table.update(dict.fromkeys(functions, spelling))
        return spelling

    return register
