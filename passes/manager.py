"""The one loop that runs passes. It checks their order, and carries results between them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import NoneType
from typing import TypeVar, cast, get_args, get_type_hints

from graphshard.garbage import paused_collection
from graphshard.passes.context import Context, GraphState, Pass

Passes = Sequence[type[Pass]]
_Result = TypeVar("_Result")


class PassOrderError(Exception):
    """A pass would run on a graph, or without a result, other than it requires."""


class PassManager:
    """Takes a freshly loaded model through `passes`, at once or in several calls of `run`.

    `watch` is called now and after each pass.
    """

    def __init__(
        self,
        passes: Passes,
        context: Context,
        watch: Callable[["PassManager"], None] | None = None,
    ) -> None:
        self.passes, self.context, self.graph = passes, context, context.program.graph
        self.done = 0
        self._state = GraphState.LOADED
        self._results: dict[type, object] = {}
        self._watch = watch or (lambda manager: None)
        self.give(context)
        self._watch(self)

    def give(self, *results: object) -> None:
        """Each takes the place of any earlier one of its type."""
        self._results |= {type(result): result for result in results}

    def get(self, kind: type[_Result]) -> _Result | None:
        return cast(_Result | None, self._results.get(kind))

    def __getitem__(self, kind: type[_Result]) -> _Result:
        if (result := self.get(kind)) is None:
            raise PassOrderError(f"no pass has given {kind.__name__} yet")
        return result

    def run(
        self,
        until: type[Pass] | None = None,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> None:
        """Go on to the end, or stop before `until`. In a wrong order, no pass runs."""
        due = self.passes[self.done : self.passes.index(until) if until else None]
        check_order(due, self._state, self._results)
        for make in due:
            if progress:
                progress(make.name, self.done, len(self.passes))
            with paused_collection():
                made = make(**{name: self[kind] for name, kind in _reads(make).items()}).run()
            self.give(*(made if isinstance(made, tuple) else () if made is None else [made]))
            self._state, self.done = make.ensures or self._state, self.done + 1
            self._watch(self)


def check_order(passes: Passes, state: GraphState, given: Iterable[type]) -> None:
    known = set(given)
    for make in passes:
        if make.requires is not state:
            raise PassOrderError(
                f"{make.name} requires a graph that is {make.requires.name}, not {state.name}"
            )
        if missing := [kind.__name__ for kind in _reads(make).values() if kind not in known]:
            raise PassOrderError(f"{make.name} reads {missing[0]}, which no earlier pass gives")
        state = make.ensures or state
        known.update(_gives(make))


@cache
def _reads(make: type[Pass]) -> dict[str, type]:
    fields = get_type_hints(make.__init__)
    return {name: kind for name, kind in fields.items() if name != "return"}


@cache
def _gives(make: type[Pass]) -> tuple[type, ...]:
    returned = get_type_hints(make.run)["return"]
    return () if returned is NoneType else get_args(returned) or (returned,)
