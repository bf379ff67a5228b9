"""From the batcher's updates to the answer to a completion or a chat, whole or as a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphshard.generation.requests import FinishReason, Logprobs, Request, Update
from graphshard.generation.text import TextStream
from graphshard.serving.dispatcher import Ticket
from graphshard.serving.metrics import Metrics
from graphshard.serving.protocol import GenerationBody, Json
from graphshard.serving.token_bytes import TokenBytes

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class ScoredToken(NamedTuple):
    token: int
    logprobs: Logprobs | None  # nothing predicts the first of a prompt
    offset: int  # in the choice's text


class Piece(NamedTuple):
    text: str
    scored: Sequence[ScoredToken] = ()
    finish_reason: FinishReason | None = None


@dataclass
class CompletionChoice:
    request: Request
    stream: TextStream
    echo: str | None  # the prompt, until it has been given
    count: int = 0  # of new tokens
    cached: int = 0
    offset: int = 0
    first_time: float | None = None
    has_begun: bool = False

    def take(self, update: Update, spelling: TokenBytes) -> Iterator[Piece]:
        """A piece for each token that settles text or has scores, and one for the end."""
        self.cached = max(self.cached, update.cached_tokens)
        if self.echo is not None:
            yield Piece(self.echo, self._score_prompt(self.echo, update, spelling))
            self.offset, self.echo = len(self.echo), None
        stream, reason = self.stream, update.finish_reason
        for at, token in enumerate(update.tokens):
            self.count += 1
            is_end = reason == "stop" and at == len(update.tokens) - 1
            text, scored = "" if is_end else stream.step(token), []
            if update.logprobs:
                scored = [ScoredToken(token, update.logprobs[at], self.offset)]
                self.offset += 0 if token in spelling.special else _characters(spelling.of(token))
            if text or scored:
                yield Piece(text, scored)
            if stream.stopped:
                break
        if reason or stream.stopped:
            rest = stream.finish()
            yield Piece(rest, (), "stop" if stream.stopped else reason)

    def _score_prompt(self, text: str, update: Update, spelling: TokenBytes) -> list[ScoredToken]:
        if not self.request.score_prompt:
            return []
        scored, offset = [], 0
        for token, scores in zip(self.request.prompt, [None, *update.prompt_logprobs], strict=True):
            scored.append(ScoredToken(token, scores, min(offset, len(text))))
            piece = spelling.of(token)
            # The tokenizer may have added a special token, or a first space.
            if token in spelling.special and not text.startswith(piece.decode(), offset):
                continue
            is_padded = not offset and not text.startswith(" ")
            offset += _characters(piece.removeprefix(b" ") if is_padded else piece)
        return scored


class GenerationReply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self,
        model: str,
        body: GenerationBody,
        choices: list[CompletionChoice],
        spelling: TokenBytes,
    ) -> None:
        self.requests = [choice.request for choice in choices]
        self._body, self._choices, self._spelling = body, choices, spelling
        self._arrival = time.monotonic()
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def answer(
        self, ticket: Ticket, metrics: Metrics
    ) -> Awaitable[Json] | AsyncIterator[list[Json]]:
        pieces = self._pieces(ticket, metrics)
        return self._chunks(pieces) if self._body.stream else self._whole(pieces)

    @abstractmethod
    def _content(self, text: str, *, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: Sequence[ScoredToken]) -> Json: ...

    async def _pieces(
        self, ticket: Ticket, metrics: Metrics
    ) -> AsyncIterator[tuple[int, list[Piece]]]:
        async for index, update in ticket.updates():
            choice, now = self._choices[index], time.monotonic()
            if choice.first_time is None:
                choice.first_time = now
                metrics.first_token.observe(now - self._arrival)
                if not index % self._body.n:
                    metrics.prompt_tokens.inc(len(choice.request.prompt))
                    metrics.cached_tokens.inc(update.cached_tokens)
            before = choice.count
            pieces = list(choice.take(update, self._spelling))
            metrics.generated_tokens.inc(choice.count - before)
            if pieces and pieces[-1].finish_reason:
                ticket.cancel(index)  # the ranks know nothing of stop texts
                if choice.count > 1:
                    metrics.between_tokens.observe((now - choice.first_time) / (choice.count - 1))
            if pieces:
                yield index, pieces

    async def _whole(self, source: AsyncIterator[tuple[int, list[Piece]]]) -> Json:
        found: list[list[Piece]] = [[] for _ in self._choices]
        async for index, pieces in source:
            found[index] += pieces
        choices = []
        for index, pieces in enumerate(found):
            text = "".join(piece.text for piece in pieces)
            scored = [each for piece in pieces for each in piece.scored]
            choices.append(self._choice(index, Piece(text, scored, pieces[-1].finish_reason)))
        return {**self._head, "choices": choices, "usage": self._usage()}

    async def _chunks(
        self, source: AsyncIterator[tuple[int, list[Piece]]]
    ) -> AsyncIterator[list[Json]]:
        options, head = self._body.stream_options, dict[str, object](self._head)
        async for index, pieces in source:
            if options.include_usage:
                head["usage"] = self._usage() if options.continuous_usage_stats else None
            yield [{**head, "choices": [self._choice(index, piece)]} for piece in pieces]
        if options.include_usage:
            yield [{**head, "choices": [], "usage": self._usage()}]

    def _choice(self, index: int, piece: Piece) -> Json:
        choice = self._choices[index]
        is_first, choice.has_begun = not choice.has_begun, True
        return {
            "index": index,
            **self._content(piece.text, is_first=is_first),
            "logprobs": None if choice.request.logprobs is None else self._logprobs(piece.scored),
            "finish_reason": piece.finish_reason,
        }

    def _usage(self) -> Json:
        firsts = self._choices[:: self._body.n]  # a prompt counts once
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        new = sum(choice.count for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached for choice in firsts)},
        }


class CompletionReply(GenerationReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str, *, is_first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, scored: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [self._spelling.text(each.token) for each in scored],
            "token_logprobs": [each.logprobs and _finite(each.logprobs.logprob) for each in scored],
            "top_logprobs": [self._likeliest(each) for each in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _likeliest(self, scored: ScoredToken) -> dict[str, float] | None:
        """With the token that is there. Of two that are spelled alike, the likelier counts."""
        if scored.logprobs is None:
            return None
        found: dict[str, float] = {}
        for token, logprob in *scored.logprobs.top, (scored.token, scored.logprobs.logprob):
            found.setdefault(self._spelling.text(token), _finite(logprob))
        return found


class ChatReply(GenerationReply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, text: str, *, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, scored: Sequence[ScoredToken]) -> Json:
        content = [
            self._entry(token, scores.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in scores.top]}
            for token, scores, _ in scored
            if scores
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        text, raw = self._spelling.text(token), self._spelling.of(token)
        return {"token": text, "logprob": _finite(logprob), "bytes": list(raw)}


def _finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


def _characters(piece: bytes) -> int:
    """How many begin in it."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)
