"""`generate`: text from a sharded language model."""

from __future__ import annotations

import difflib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.format.sharded import ShardedModel
from graphshard.generation.batcher import (
    MAX_BATCH,
    Batcher,
    check_limits,
    checked,
    describe_open,
    limited,
)
from graphshard.generation.decoder import Decoder, describe
from graphshard.generation.requests import FinishReason, Logprobs, Request, Update
from graphshard.generation.sampling import Sampling
from graphshard.generation.text import TextStream, stop_texts
from graphshard.runtime.rpc.ranks import checking
from graphshard.runtime.session import ShardedSession

if TYPE_CHECKING:
    from graphshard.generation.vocabulary import Vocabulary
    from graphshard.tokenizing.template import Message

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Generation:
    """What follows the prompt. If `ended`, the last of `tokens` is an end-of-text token."""

    text: str
    tokens: list[int]
    ended: bool
    #: "stop" at an end-of-text token or a stop text, "length" at the limit of tokens or context.
    finish_reason: FinishReason
    #: One for each of `tokens`, if asked for.
    logprobs: list[Logprobs] | None = None

    def __str__(self) -> str:
        return self.text


def generate(
    model: PathLike | ShardedSession,
    prompt: Prompt | Sequence[Prompt] | None = None,
    *,
    messages: Sequence[Message] | Sequence[Sequence[Message]] | None = None,
    system: str | None = None,
    tokenizer: PathLike | None = None,
    chat: bool = False,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Iterable[str] | None = None,
    eos: Iterable[int] | None = None,
    decoder_start: int | None = None,
    logprobs: int | None = None,
    generation_config: bool = True,
    max_batch: int = MAX_BATCH,
    max_context: int | None = None,
    dims: Mapping[str, int] | None = None,
    on_text: Callable[[str], object] = lambda text: None,
    **options: Any,
) -> Any:
    """Continue `prompt`, which is text or token ids, or answer the chat in `messages`.

    Returns a Generation. A list of prompts or of chats is generated together, `max_batch` at a
    time, and gives a list. `options` are those of `Session`.

    `tokenizer` is a folder or a name on the Hugging Face Hub. `chat` puts the prompt in its chat
    template, and `system` does so behind a system message. `eos` replaces its end-of-text tokens.
    Its generation_config.json gives the settings that are not given here, unless
    `generation_config` is false. `dims` gives sizes of the cache that the model leaves open.
    `on_text` is called with each piece of text as it comes, one prompt's after another's.
    """
    with checking(options.get("transport"), options.get("provider")):
        _check_options(options, model)
        check_limits(max_batch, max_context)
        given = _given(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            eos_token_id=None if eos is None else tuple(eos),
            decoder_start_token_id=None if decoder_start is None else (decoder_start,),
        )
        decoder = limited(_describe(model, dims or {}), max_context)
        vocabulary = None if tokenizer is None else _vocabulary(tokenizer)
        if (stops := stop_texts(stop)) and not vocabulary:
            raise InputError("--stop needs a tokenizer: give its folder or its name")
        sampling = (
            vocabulary.sampling(given, generation_config) if vocabulary else Sampling(**given)
        )
        prompts, many = _prompts(prompt, messages, system, chat, vocabulary)
        requests = [checked(Request(tokens, sampling, logprobs), decoder) for tokens in prompts]
    drafts = []
    for request in requests:
        before = sampling.decoder_start_token_id if decoder.has_encoder else request.prompt
        drafts.append(_Draft(request, vocabulary.text_after(before, stops) if vocabulary else None))
    with (
        nullcontext(model)
        if isinstance(model, ShardedSession)
        else ShardedSession(model, **options) as session,
        _batcher(session, decoder, min(max_batch, len(requests)), max_batch) as batcher,
    ):
        _write(drafts, batcher, on_text)
    results = [draft.result() for draft in drafts]
    return results if many else results[0]


@dataclass
class _Draft:
    request: Request
    stream: TextStream | None
    pieces: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    ended: bool = False
    finish_reason: FinishReason | None = None

    def take(self, update: Update) -> None:
        stream, self.finish_reason = self.stream, update.finish_reason
        self.logprobs += update.logprobs
        for at, token in enumerate(update.tokens, 1):
            self.tokens.append(token)
            self.ended = update.finish_reason == "stop" and at == len(update.tokens)
            if stream and not self.ended:
                self.pieces.append(stream.step(token))
                if stream.stopped:
                    break
        if stream and self.finish_reason:
            self.pieces.append(stream.finish())
        if stream and stream.stopped:
            self.finish_reason = "stop"

    def result(self) -> Generation:
        assert self.finish_reason
        logprobs = None if self.request.logprobs is None else self.logprobs[: len(self.tokens)]
        text = "".join(self.pieces)
        return Generation(text, self.tokens, self.ended, self.finish_reason, logprobs)


def _write(drafts: Sequence[_Draft], batcher: Batcher, on_text: Callable[[str], object]) -> None:
    by_id = {batcher.add(draft.request): draft for draft in drafts}
    for draft in drafts:
        shown = 0
        while True:
            for piece in filter(None, draft.pieces[shown:]):
                on_text(piece)
            shown = len(draft.pieces)
            if draft.finish_reason:
                break
            for update in batcher.step():
                if update.error:
                    raise update.error
                by_id[update.id].take(update)
                if by_id[update.id].finish_reason:
                    batcher.cancel(update.id)


# An open Session's last model description and Batcher, whose caches the next call can go on from.
_described = weakref.WeakKeyDictionary[ShardedSession, tuple[dict[str, int], Decoder]]()
_idle = weakref.WeakKeyDictionary[ShardedSession, tuple[Decoder, Batcher]]()


def _describe(model: PathLike | ShardedSession, dims: Mapping[str, int]) -> Decoder:
    if not isinstance(model, ShardedSession):
        return describe(ShardedModel.load(model), dims)
    if model not in _described or _described[model][0] != dims:
        _described[model] = dict(dims), describe_open(model, dims)
    return _described[model][1]


@contextmanager
def _batcher(session: ShardedSession, decoder: Decoder, least: int, most: int) -> Iterator[Batcher]:
    described, batcher = _idle.pop(session, (None, None))
    if not (batcher and described == decoder and least <= batcher.max_batch <= most):
        batcher = Batcher(session, max_batch=max(least, 1), decoder=decoder)
        batcher.release_session()
    yield batcher
    _idle[session] = decoder, batcher


def _check_options(options: Mapping[str, Any], model: PathLike | ShardedSession) -> None:
    known = inspect.signature(ShardedSession).parameters
    for name in sorted(options):
        if name not in known:
            near = difflib.get_close_matches(name, inspect.signature(generate).parameters, 1)
            guess = f": did you mean {near[0]!r}?" if near else ""
            raise InputError(f"generate has no keyword {name!r}{guess}")
        if options[name] and isinstance(model, ShardedSession):
            raise InputError(f"an open Session has its options already: leave out {name}")


def _given(**settings: Any) -> dict[str, Any]:
    given = {name: value for name, value in settings.items() if value is not None}
    greedy = not Sampling(**given).temperature
    for name in "top_k", "top_p", "min_p":
        if greedy and name in given:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} is for sampling: give it with a --temperature above 0")
    return given


def _vocabulary(tokenizer: PathLike) -> Vocabulary:
    from graphshard.generation.vocabulary import Vocabulary  # needs the extra

    return Vocabulary(tokenizer)


def _prompts(
    prompt: Any, messages: Any, system: str | None, chat: bool, vocabulary: Vocabulary | None
) -> tuple[list[Any], bool]:
    """The tokens of each prompt, and whether a list of them was given."""
    if (prompt is None) == (messages is None):
        raise InputError("give either a prompt or messages")
    given = messages if prompt is None else prompt
    if isinstance(given, Iterator):
        given = list(given)
    first = next(iter(given), None) if isinstance(given, Iterable) else None
    if prompt is None:
        many = isinstance(first, list | tuple)
    else:
        many = not isinstance(given, str) and isinstance(first, Iterable) and _has_length(first)
    chat = chat or system is not None or prompt is None

    def encode(one: Any) -> Any:
        if not (chat or isinstance(one, str)):
            return one
        if not vocabulary:
            raise InputError("a prompt of text needs a tokenizer: give its folder or its name")
        if not chat:
            return vocabulary.encode(one, chat=False)
        if prompt is not None and not isinstance(one, str):
            raise InputError("a chat template needs a prompt of text, not of token ids")
        turns = one if prompt is None else [{"role": "user", "content": one}]
        return vocabulary.encode_chat(turns, system)

    return list(map(encode, given if many else [given])), many


def _has_length(item: object) -> bool:
    """An element of a torch tensor of token ids claims to be iterable too."""
    return getattr(item, "ndim", 1) > 0
