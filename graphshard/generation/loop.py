"""The loop of steps that runs on the ranks, between two calls of a `Batcher`."""

import math
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from graphshard.format.stages import stage_of
from graphshard.generation.decoder import Decoder
from graphshard.generation.requests import Logprobs, Request, Update
from graphshard.generation.runner import ModelRunner
from graphshard.generation.sampling import Sampler, log_probabilities, no_choice
from graphshard.generation.scheduler import BatchSlot, Scheduler, Step
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array

_SECONDS = 0.04  # the caller takes a core from the ranks whenever it is woken


class Setup(NamedTuple):
    decoder: Decoder
    max_batch: int


class Order(NamedTuple):
    batcher: int
    setup: Setup | None  # starts the batcher's loop afresh
    added: list[tuple[int, Request, list[int]]]  # with the tokens that each has already got
    removed: list[int]
    most_steps: int
    closed: list[int]  # other batchers, which are gone


class LoopReply(NamedTuple):
    updates: list[Update]
    failures: dict[int, str]


class Loops:
    """A rank's loop for each Batcher of a Session."""

    def __init__(self, rank: Rank, executor: Executor) -> None:
        self._rank, self._executor = rank, executor
        self._loops: dict[int, Loop] = {}

    def __call__(self, message: Any) -> LoopReply | None:
        """None if the batcher is not known here, as on ranks that have been started again."""
        order = message if isinstance(message, Order) else msgspec.convert(message, Order)
        for number in order.closed:
            self._loops.pop(number, None)
        self._rank.undo.append(lambda: self._loops.pop(order.batcher, None))
        if order.setup:
            self._loops[order.batcher] = Loop(self._rank, self._executor, *order.setup)
        loop = self._loops.get(order.batcher)
        return loop.follow(order) if loop else None


@dataclass
class _Running:
    request: Request
    sampler: Sampler
    #: The log-probabilities of the prompt so far, while they are being collected.
    scores: list[Logprobs] | None
    is_plain: bool = field(init=False)  # nothing but the likeliest token is wanted

    def __post_init__(self) -> None:
        request = self.request
        self.is_plain = request.sampling.is_plain and request.logprobs is None


class Loop:
    def __init__(self, rank: Rank, executor: Executor, decoder: Decoder, max_batch: int) -> None:
        self._rank, self._decoder = rank, decoder
        self._runner = ModelRunner(rank, executor, decoder)
        self._scheduler = Scheduler(decoder.traits, max_batch, self._runner.lanes)
        self._running: dict[int | None, _Running] = {}
        ranks = range(rank.mesh.size)
        self._choosers = [n for n in ranks if decoder.stage in (None, stage_of(rank.mesh, n))]
        self._updates: dict[int, Update] = {}
        self._failures: dict[int, str] = {}

    def follow(self, order: Order) -> LoopReply:
        """Make steps until time is up, or a request has its first or its last token."""
        deadline = time.monotonic() + _SECONDS
        for number in order.removed:
            self._remove(number)
        for added in order.added:
            self._add(*added)
        self._updates, self._failures = {}, {}
        for _ in range(order.most_steps):
            if not self._scheduler.busy or self._step(self._scheduler.schedule(), deadline):
                break
        return LoopReply(list(self._updates.values()), self._failures)

    def _add(self, number: int, request: Request, got: Sequence[int]) -> None:
        source = request.prompt if self._decoder.has_encoder else ()
        start = request.sampling.decoder_start_token_id if source else request.prompt
        sampler = Sampler(request.sampling, start)
        for token in got:
            sampler.append(token)
        scored = request.score_prompt and not got
        self._running[number] = _Running(request, sampler, [] if scored else None)
        self._scheduler.add(number, sampler.tokens, source, reuses=not scored)

    def _remove(self, number: int, *, spoiled: bool = False) -> None:
        del self._running[number]
        self._scheduler.remove(number, spoiled=spoiled)

    def _step(self, step: Step, deadline: float) -> bool:
        """Returns whether the caller is due an answer."""
        runner, running, width = self._runner, self._running, step.width
        scored = any(running[slot.request].scores is not None for slot in step.slots)
        logits = runner.run(step, scored)
        rows = [
            (n, s, running[s.request]) for n, s in enumerate(runner.rows) if s.request in running
        ]
        due = [row for row in rows if row[1].pending == width]

        # Each rank offers its best token for each row as (score, -token), and the greatest wins.
        offers = [-math.inf, 0.0] * len(runner.rows)
        reports: list[tuple[int, bool, list[Logprobs]]] = []
        if logits:
            last, first = logits.block[:, -1], logits.first_row
            for n, _, each in due:
                if each.is_plain and last.size and first <= n < first + len(last):
                    score = float(last[n - first, best := int(last[n - first].argmax())])
                    offers[2 * n : 2 * n + 2] = _ordered(score), -logits.first_token - best
            if scored or not all(each.is_plain for _, _, each in due):
                whole = runner.whole(logits)
                for turn, (n, slot, each) in enumerate(rows):
                    if self._choosers[turn % len(self._choosers)] == self._rank.number:
                        reports += self._choose(n, slot, each, whole[n], width, offers)
        layout = f"{len(offers) + 1}d"
        own = struct.pack(layout, *offers, time.monotonic() > deadline)
        shared = [struct.unpack(layout, b) for b in self._rank.transport.everyone.share_bytes(own)]
        answers = bool(shared[0][-1])

        chosen: dict[int | None, list[Logprobs]] = {}
        if scored or any(each.request.logprobs is not None for _, _, each in due):
            for number, of_prompt, found in (r for part in self._rank.share(reports) for r in part):
                entries = [Logprobs(own, [tuple(pair) for pair in top]) for own, top in found]
                if not of_prompt:
                    chosen[number] = entries
                elif (scores := running[number].scores) is not None:
                    scores += entries
        self._scheduler.advance(step)
        for n, slot, each in due:
            score, token = max([offered[2 * n : 2 * n + 2] for offered in shared])
            answers |= self._extend(slot, each, score, -int(token), chosen.get(slot.request, []))
        return answers

    def _choose(
        self,
        row: int,
        slot: BatchSlot,
        each: _Running,
        logits: Array,
        width: int,
        offers: list[float],
    ) -> list[tuple[int, bool, list[Logprobs]]]:
        """What only one rank works out for a row, from its whole `logits`."""
        assert slot.request is not None
        top, reports = each.request.logprobs, []
        if each.scores is not None:
            following = slot.tokens[slot.cached + 1 : slot.cached + width + 1]
            pairs = zip(logits, following, strict=False)
            found = [Logprobs(*log_probabilities(*pair, top or 0)) for pair in pairs]
            reports.append((slot.request, True, found))
        if slot.pending == width and not each.is_plain:
            if (token := each.sampler.pick(logits[-1])) is None:
                offers[2 * row] = -math.inf if math.isfinite(logits[-1].max()) else math.inf
            else:
                offers[2 * row : 2 * row + 2] = 0, -token
                if top is not None:
                    found = [Logprobs(*log_probabilities(logits[-1], token, top))]
                    reports.append((slot.request, False, found))
        return reports

    def _extend(
        self, slot: BatchSlot, each: _Running, score: float, token: int, logprobs: list[Logprobs]
    ) -> bool:
        """Returns whether `token` is the request's first or last."""
        number, sampler, longest = slot.request, each.sampler, self._decoder.context_length
        assert number is not None
        if not (update := self._updates.get(number)):
            update = self._updates[number] = Update(number, cached_tokens=slot.reused)
        if each.scores is not None:
            update.prompt_logprobs, each.scores = each.scores, None
        if sampler.sampling.max_new_tokens and len(sampler.tokens) < longest:
            if not math.isfinite(score):
                self._failures[number] = no_choice(len(sampler.tokens), finite=score < 0)
                self._remove(number, spoiled=True)
                return True
            sampler.append(token)
            update.tokens.append(token)
            update.logprobs += logprobs
        if sampler.finished or len(sampler.tokens) >= longest:
            update.finish_reason = "stop" if sampler.ended else "length"
            self._remove(number)
            return True
        return sampler.count == 1


def _ordered(score: float) -> float:
    """NaN must win, for it to be noticed."""
    return math.inf if math.isnan(score) else score
