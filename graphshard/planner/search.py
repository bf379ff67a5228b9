"""The search: sketch every mesh, compile the most promising, and take the best that fits."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from graphshard.errors import InputError
from graphshard.plan.syntax import Plan
from graphshard.planner.candidate import Candidate, Choice
from graphshard.planner.compiled import Priced, price
from graphshard.planner.goal import Goal
from graphshard.planner.memory import PROCESS_BYTES
from graphshard.planner.meshes import Axes, Space, busy_axes
from graphshard.planner.sketch import Sketch
from graphshard.planner.subject import Subject
from graphshard.planner.units import spell_bytes
from graphshard.sharding.mesh import MAX_RANKS, Mesh

Progress = Callable[[str, int, int], None]
_DOUBT = 1.15  # a sketch may be off by this factor
# Beyond the first, so many meshes are compiled as have this many nodes in all.
_SPARE_NODES, _MOST_SPARE = 3000, 4
_RETRIES = 2  # further meshes, or counts of ranks, where the first disappoint


class NothingFits(NamedTuple):
    least: float  # the `--memory` that would do; infinite where no mesh serves at all
    explain: Callable[[], str]  # it searches on, among more ranks


def choose(subject: Subject, plan: Plan, goal: Goal, progress: Progress | None = None) -> Choice:
    """The plan with the best mesh. Raises InputError, with what would do, if none fits."""
    if isinstance(found := search(subject, plan, goal, progress), NothingFits):
        raise InputError(found.explain())
    return found


def search(
    subject: Subject, plan: Plan, goal: Goal, progress: Progress | None = None
) -> Choice | NothingFits:
    return _Search(subject, plan, goal, progress or (lambda label, done, total: None)).choose()


class _Search:
    def __init__(self, subject: Subject, plan: Plan, goal: Goal, progress: Progress) -> None:
        self._subject, self._plan, self._goal, self._progress = subject, plan, goal, progress
        self._space = Space(plan, goal.fixed, subject.strategies)
        self._limit = goal.memory or math.inf
        self._sketches: dict[Axes, Sketch] = {}
        self._priced: dict[Mesh, Priced] = {}
        self._failures: dict[Mesh, str] = {}
        self._warnings: list[str] = []

    def choose(self) -> Choice | NothingFits:
        goal = self._goal
        if not (sketched := self._sketched(goal.ranks)):
            fixed = Mesh(self._space.fixed) if self._space.fixed else "the plan's axes"
            raise InputError(f"no mesh of {goal.ranks} ranks has {fixed}: change --ranks")
        if (best := self._best(sketched)) is None:
            least = min((each.memory for each in self._leanest(sketched)), default=math.inf)
            return NothingFits(least, lambda: self._what_would_do(sketched))
        priced = self._priced[best.mesh]
        if best.memory + priced.ungathered > self._limit:
            self._warnings.append(
                f"under a launcher each rank also gets the whole outputs, of "
                f"{spell_bytes(priced.ungathered)}, which do not fit: `keep` leaves them sharded"
            )
        if idle := [axis for axis in priced.idle if axis not in self._space.named]:
            self._warnings.append(
                f"fewer ranks are as fast at these sizes: those along {' and '.join(idle)} only "
                "repeat the work"
            )
        known = (self._priced[c.mesh].candidate if c.mesh in self._priced else c for c in sketched)
        others = sorted((each for each in known if each != best), key=self._score)
        judged = [replace(each, verdict=self._verdict(each, best)) for each in (best, *others)]
        return Choice(
            replace(self._plan, mesh=best.mesh),
            judged,
            goal.objective,
            goal.memory,
            goal.cluster_file,
            priced.sizes,
            priced.assumed,
            self._warnings,
        )

    def _score(self, candidate: Candidate) -> float:
        rows = candidate.batch if self._goal.objective == "throughput" else 1
        return candidate.seconds / max(rows, 1)

    def _sketched(self, ranks: int) -> list[Candidate]:
        goal = replace(self._goal, ranks=ranks)
        families = (each for each in self._space.families if self._space.sizes(each, ranks))
        return [c for each in families for c in self._sketch(each).candidates(self._space, goal)]

    def _sketch(self, family: Axes) -> Sketch:
        if family not in self._sketches:
            self._progress(f"sketching {', '.join(family)}", 0, 0)
            try:
                self._sketches[family] = self._draw(family)
            except InputError:
                if not (serving := tuple(axis for axis in family if self._serves(axis))):
                    raise
                self._sketches[family] = self._draw(serving)
        return self._sketches[family]

    def _draw(self, family: Axes) -> Sketch:
        return Sketch(self._subject, self._plan, family, self._goal.cluster.accelerated)

    def _serves(self, axis: str) -> bool:
        try:
            if axis not in self._space.named:
                self._draw((*self._space.named, axis))
        except InputError as error:
            self._warnings.append(f"the planner left out {axis}: {error}")
            return False
        return True

    def _compiled(self, sketched: Iterable[Candidate]) -> Iterator[Candidate]:
        """Those that compile. Once one does not, no other with just its axes is tried."""
        failed: set[frozenset[str]] = set()
        for mesh in (each.mesh for each in sketched):
            if (axes := busy_axes(mesh)) in failed:
                continue
            if mesh not in self._priced and mesh not in self._failures:
                self._progress(f"trying {mesh}", 0, 0)
                try:
                    plan = replace(self._plan, mesh=mesh)
                    self._priced[mesh] = price(self._subject, plan, self._goal)
                except InputError as error:
                    self._failures[mesh] = str(error)
            if mesh in self._failures:
                failed.add(axes)
            else:
                yield self._priced[mesh].candidate

    @property
    def _spare(self) -> int:
        nodes = next(iter(self._sketches.values())).nodes
        return min(_SPARE_NODES // max(nodes, 1), _MOST_SPARE)

    def _best(self, sketched: list[Candidate]) -> Candidate | None:
        fitting: list[Candidate] = []
        spare, tried = self._spare, 0

        def is_worth_trying(each: Candidate) -> bool:
            bar = min(map(self._score, fitting), default=math.inf)
            need, room = each.memory - PROCESS_BYTES, self._limit - PROCESS_BYTES
            if tried <= spare:
                fits = need <= room * (_DOUBT if tried < spare else 1)
                return fits and self._score(each) <= bar * _DOUBT
            # The sketches have misled, so only one that promises a clear gain gets a retry.
            clear = need * _DOUBT <= room and self._score(each) * _DOUBT < bar
            return clear and tried <= spare + _RETRIES

        for each in self._compiled(filter(is_worth_trying, sorted(sketched, key=self._score))):
            tried += 1
            if each.memory <= self._limit:
                fitting.append(each)
        fitting = fitting or [c for c in self._leanest(sketched) if c.memory <= self._limit]
        return min(fitting, key=self._score, default=None)

    def _leanest(self, sketched: list[Candidate]) -> list[Candidate]:
        """They do not depend on the limit, so the memory of any of them is a limit that works."""
        by_memory = sorted(sketched, key=lambda each: each.memory)
        return list(itertools.islice(self._compiled(by_memory), 1 + self._spare // 2))

    def _what_would_do(self, sketched: list[Candidate]) -> str:
        ranks = f"{self._goal.ranks:,} rank{'s' * (self._goal.ranks > 1)}"
        if not (leanest := self._leanest(sketched)):
            mesh, reason = next(iter(self._failures.items()))
            return f"no mesh of {ranks} serves; for {mesh}: {reason}"
        least = min(leanest, key=lambda each: each.memory)
        priced, enough = self._priced[least.mesh], self._enough_ranks()
        sizes = ", ".join(f"{name}={size}" for name, size in priced.sizes.items())
        at = sizes and f" at {sizes}" + " (assumed: give --dim or --inputs)" * bool(priced.assumed)
        return (
            f"no plan for {ranks} fits in {spell_bytes(self._limit)} a rank{at}: the leanest, "
            f"{least.mesh}, holds {spell_bytes(least.weight_bytes)} of weights, "
            f"{spell_bytes(least.activation_bytes)} of activations, and "
            f"{spell_bytes(least.overhead_bytes)} of the process's and onnxruntime's own. "
            f"Give --memory {spell_bytes(least.memory)}"
            + (f", or --ranks {enough}" if enough else "; no more ranks were found that would do")
        )

    def _enough_ranks(self) -> int | None:
        """A larger number of ranks for which this very search succeeds."""
        unit = math.prod(self._space.fixed.values())
        weights = next(iter(self._sketches.values())).weight_bytes
        counts = (unit * times for times in (*range(1, 8), *(2**n for n in range(3, 13))))
        larger = (
            (ranks, self._sketched(ranks))
            for ranks in counts
            if self._goal.ranks < ranks <= MAX_RANKS and weights <= ranks * self._limit
        )
        hopeful = (pair for pair in larger if any(c.memory <= self._limit for c in pair[1]))
        tries = itertools.islice(hopeful, _RETRIES + self._spare)
        return next((ranks for ranks, sketched in tries if self._best(sketched)), None)

    def _verdict(self, each: Candidate, best: Candidate) -> str:
        if each == best:
            return "chosen"
        if each.mesh in self._failures:
            return self._failures[each.mesh]
        if each.memory > self._limit:
            return "does not fit"
        if self._score(each) < self._score(best):
            return "no clear gain, or like one that did not serve"
        scale = self._score(each) / (each.seconds or 1), self._score(best) / (best.seconds or 1)
        causes = {
            "more work on a rank": each.computing * scale[0] - best.computing * scale[1],
            "more communication": each.communicating * scale[0] - best.communicating * scale[1],
            "stages wait": each.waiting * scale[0] - best.waiting * scale[1],
        }
        return max(causes, key=causes.__getitem__) if max(causes.values()) > 0 else "no faster"
