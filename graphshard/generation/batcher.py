"""`Batcher`: the caller's side of generating many sequences at once."""

import itertools
import operator
import threading
import weakref
import zlib
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from graphshard.errors import InputError, RunError
from graphshard.format.sharded import ShardedModel
from graphshard.generation.decoder import Decoder, describe
from graphshard.generation.loop import LoopReply, Loops, Order, Setup
from graphshard.generation.requests import Request, Update
from graphshard.generation.sampling import Sampling
from graphshard.runtime.execute.inference import identify
from graphshard.runtime.session import ShardedSession

MAX_BATCH = 8
MAX_LOGPROBS = 100
_MOST_STEPS = 64  # in a call
_LOOPS = f"{Loops.__module__}:{Loops.__name__}"


class _Roster:
    """The Batchers of one Session."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.closed: list[int] = []


_rosters = weakref.WeakKeyDictionary[ShardedSession, _Roster]()


class Batcher:
    """Requests join and leave between steps. The ranks schedule them, and choose their tokens.

    One thread calls `step`; others may `add` and `cancel` meanwhile. Under a launcher, every rank
    makes the same calls.
    """

    def __init__(
        self,
        session: ShardedSession,
        *,
        max_batch: int = MAX_BATCH,
        max_context: int | None = None,
        dims: Mapping[str, int] | None = None,
        decoder: Decoder | None = None,
    ) -> None:
        """`max_batch` requests run at a time, and the rest wait. `max_context` limits each one's
        tokens, with its prompt. `dims` gives sizes of the cache that the model leaves open.
        """
        check_limits(max_batch, max_context)
        decoder = decoder or describe_open(session, dims or {})
        self._decoder = limited(decoder, max_context)
        self.max_batch = max_batch
        self.context_length = self._decoder.context_length
        self.vocabulary_size = decoder.vocabulary_size
        self.has_encoder = decoder.has_encoder
        self._extend = weakref.WeakMethod(session._extend)
        self._session: ShardedSession | None = session
        self._roster = _rosters.setdefault(session, _Roster())
        self._number = next(self._roster.numbers)
        weakref.finalize(self, self._roster.closed.append, self._number)
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._open: dict[int, tuple[Request, list[int]]] = {}  # with the tokens so far
        self._sent: set[int] | None = None  # the requests on the ranks, if those have a loop
        self._suspects: dict[int, int] = {}  # with the tokens that each must reach alone

    @property
    def busy(self) -> bool:
        """Whether any request is running or waiting."""
        return bool(self._open)

    def add(self, request: Request) -> int:
        """Returns the request's id. Raises InputError for one that cannot be served."""
        request = checked(request, self._decoder)
        with self._lock:
            self._open[number := next(self._ids)] = request, []
        return number

    def cancel(self, id: int) -> None:
        """No later `step` has an update for it. It may have finished already."""
        with self._lock:
            self._open.pop(id, None)

    def step(self) -> list[Update]:
        """Let the ranks work for some 40 ms, or until a request has its first or last token.

        An error that is raised here, such as a dead rank's, ends all requests.
        """
        with self._lock:
            if not self._open:
                return []
            order = self._order()
            checksum = zlib.crc32(ascii((order.added, order.removed)).encode())
            fingerprint = f"{len(self._open)} requests (checksum {checksum:08x})"
        extend = self._extend()
        assert extend
        try:
            reply = extend(_LOOPS, order, fingerprint)
        except InputError as error:
            with self._lock:
                return self._after_refusal(error)
        except BaseException:
            with self._lock:
                self._open.clear()
                self._sent = None
            raise
        with self._lock:
            if reply is None:
                self._sent = None
                return []
            return self._take(
                reply if isinstance(reply, LoopReply) else msgspec.convert(reply, LoopReply)
            )

    def release_session(self) -> None:
        """From now on this Batcher does not keep its Session alive."""
        self._session = None

    def _order(self) -> Order:
        self._suspects = {
            number: goal
            for number, goal in self._suspects.items()
            if number in self._open and len(self._open[number][1]) < goal
        }
        wanted = list(self._suspects)[:1] or list(self._open)
        setup = Setup(self._decoder, self.max_batch) if self._sent is None else None
        sent, self._sent = self._sent or set(), set(wanted)
        added = [(number, *self._open[number]) for number in wanted if number not in sent]
        closed = [self._roster.closed.pop() for _ in range(len(self._roster.closed))]
        steps = 1 if self._suspects else _MOST_STEPS
        return Order(self._number, setup, added, sorted(sent - self._sent), steps, closed)

    def _take(self, answer: LoopReply) -> list[Update]:
        updates = []
        for update in answer.updates:
            if update.id in answer.failures:
                update.error = RunError(answer.failures[update.id])
            if update.id in self._open:
                self._open[update.id][1].extend(update.tokens)
                updates.append(update)
            if update.finish_reason or update.error:
                self._open.pop(update.id, None)
                self._sent = (self._sent or set()) - {update.id}
        return updates

    def _after_refusal(self, error: InputError) -> list[Update]:
        """The ranks have lost their caches. Each request that ran now goes as far alone."""
        ran, self._sent = sorted(self._sent or ())[: self.max_batch], None
        if not self._suspects:
            known = (number for number in ran if number in self._open)
            self._suspects = {n: len(self._open[n][1]) + _MOST_STEPS for n in known}
        elif found := self._open.pop(ran[0], None):
            length = len(found[0].prompt) + len(found[1])
            refusal = InputError(f"the model cannot go on from {length} tokens: {error}")
            return [Update(ran[0], error=refusal)]
        return []


def describe_open(session: ShardedSession, dims: Mapping[str, int]) -> Decoder:
    if identify(model := ShardedModel.load(session.path)) != session._identity:
        raise InputError(f"{session.path} has changed since this Session opened it: open another")
    return describe(model, dims)


def check_limits(max_batch: int, max_context: int | None) -> None:
    for flag, limit in ("max-batch", max_batch), ("max-context", max_context):
        if limit is not None and not (isinstance(limit, int) and limit >= 1):
            raise InputError(f"--{flag} is {limit}: give a whole number, 1 or more")


def limited(decoder: Decoder, max_context: int | None) -> Decoder:
    longest = decoder.context_length
    return replace(decoder, context_length=min(longest, max_context or longest))


def checked(request: Request, decoder: Decoder) -> Request:
    """`request` in Python's own types, if the model can serve it."""
    try:
        prompt = list(map(operator.index, request.prompt))
    except TypeError:
        raise InputError("give a prompt as text, or as a list of token ids") from None
    if not prompt:
        raise InputError("the prompt is empty: the model needs a token to go on from")
    try:
        plain = msgspec.to_builtins(request.sampling, enc_hook=operator.methodcaller("item"))
        sampling = msgspec.convert(plain, Sampling)
    except (msgspec.ValidationError, AttributeError) as error:
        raise InputError(f"a setting for sampling has the wrong type: {error}") from None
    start = sampling.decoder_start_token_id if decoder.has_encoder else ()
    if decoder.has_encoder and not start:
        raise InputError(
            "an encoder-decoder needs a token to start from: give a tokenizer whose config has "
            "decoder_start_token_id, or --decoder-start"
        )
    for token in min(*prompt, *start, 0), max(*prompt, *start, 0):
        if not 0 <= token < decoder.vocabulary_size:
            raise InputError(
                f"the prompt has the token id {token}, which is out of range: "
                f"the model has {decoder.vocabulary_size} tokens"
            )
    if len(prompt) > decoder.context_length and not decoder.has_encoder:
        raise InputError(
            f"the prompt has {len(prompt)} tokens, but the context holds {decoder.context_length}"
        )
    top = request.logprobs
    if top is not None and not (isinstance(top, int) and 0 <= top <= MAX_LOGPROBS):
        raise InputError(f"logprobs is {top}: give a whole number from 0 to {MAX_LOGPROBS}")
    if request.score_prompt and (decoder.has_encoder or decoder.logits_rank != 3):
        raise InputError("this model gives no logits for the tokens of its prompt")
    return Request(prompt, sampling, None if top is None else int(top), bool(request.score_prompt))
