"""From a request for a completion or a chat's answer to the sequences that it asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from graphshard.format.sharded import ShardedModel
from graphshard.generation.batcher import MAX_BATCH, Batcher, checked, limited
from graphshard.generation.decoder import Decoder, describe
from graphshard.generation.requests import Request
from graphshard.generation.sampling import Sampling
from graphshard.generation.text import stop_texts
from graphshard.generation.vocabulary import Vocabulary
from graphshard.runtime.session import ShardedSession
from graphshard.serving import protocol
from graphshard.serving.app import CHAT, COMPLETIONS
from graphshard.serving.choices import ChatReply, CompletionChoice, CompletionReply
from graphshard.serving.protocol import ApiError, ChatBody, CompletionBody, GenerationBody
from graphshard.serving.token_bytes import TokenBytes
from graphshard.tokenizing.files import ModelFiles

MAX_SCORES = 1 << 22  # log-probabilities that one answer may come to
_UNSTATED_CONTEXT = 8192


class CompletionService:
    def __init__(
        self,
        name: str,
        session: ShardedSession,
        vocabulary: Vocabulary,
        max_batch: int | None,
        max_context: int | None,
        dims: Mapping[str, int] | None,
        generation_config: bool,
    ) -> None:
        decoder = describe(ShardedModel.load(session.path), dims or {})
        self._decoder = limited(decoder, max_context or _context(decoder, vocabulary.files))
        self.name, self.context_length = name, self._decoder.context_length
        self.batcher = Batcher(session, max_batch=max_batch or MAX_BATCH, decoder=self._decoder)
        self.routes = {CHAT: self._chat, COMPLETIONS: self._complete}
        self._vocabulary, self._bytes = vocabulary, TokenBytes(vocabulary.tokenizer)
        self._follows_config = generation_config
        # What the model's files rule out is said now, and not to each client.
        checked(Request([0], self._sampling(GenerationBody(), 1)), self._decoder)

    def _complete(self, content: bytes) -> CompletionReply:
        body = protocol.parse(content, CompletionBody)
        sampling = self._sampling(body, body.max_tokens)
        encode, choices = partial(self._vocabulary.encode, chat=False), []
        for given in protocol.listed(body.prompt, "prompt", protocol.MAX_CHOICES // body.n):
            prompt = protocol.tokenized(given, encode, self._room(sampling), "prompt")
            scored = body.echo and body.logprobs is not None
            request = checked(Request(prompt, sampling, body.logprobs, scored), self._decoder)
            echo = None
            if body.echo:
                decode = partial(self._vocabulary.tokenizer.decode, skip_special_tokens=False)
                echo = given if isinstance(given, str) else decode(given)
            choices += self._choices(body, request, echo)
        self._check_scores(choices)
        return CompletionReply(self.name, body, choices, self._bytes)

    def _chat(self, content: bytes) -> ChatReply:
        body = protocol.parse(content, ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs`: true", param="top_logprobs")
        limits = {body.max_tokens, body.max_completion_tokens}
        most, *others = [each for each in limits if each is not None] or [self.context_length]
        if others:
            message = "`max_tokens` and `max_completion_tokens` differ: give one"
            raise ApiError(400, message, param="max_tokens")
        sampling = self._sampling(body, most)
        messages = [_message(fields, at) for at, fields in enumerate(body.messages)]
        room = self._room(sampling)
        protocol.check_characters(sum(len(each["content"]) for each in messages), room, "messages")
        prompt = self._vocabulary.encode_chat(messages)
        protocol.check_tokens(len(prompt), room, "messages")
        request = Request(prompt, sampling, body.top_logprobs if body.logprobs else None)
        choices = self._choices(body, checked(request, self._decoder), None)
        self._check_scores(choices)
        return ChatReply(self.name, body, choices, self._bytes)

    def _room(self, sampling: Sampling) -> int:
        """The longest prompt. lm-eval counts on a new token, and drops the last score for it."""
        shares_context = sampling.max_new_tokens > 0 and not self._decoder.has_encoder
        return self.context_length - shares_context

    def _sampling(self, body: GenerationBody, max_tokens: int) -> Sampling:
        settings = {
            "max_new_tokens": max_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "min_p": body.min_p,
            "repetition_penalty": body.repetition_penalty,
            "min_new_tokens": body.min_tokens,
            "eos_token_id": () if body.ignore_eos else None,
        }
        given: dict[str, Any] = {name: v for name, v in settings.items() if v is not None}
        if body.top_k is not None:
            given["top_k"] = body.top_k if body.top_k > 0 else None
        sampling = self._vocabulary.sampling(given, self._follows_config)
        if max(body.logit_bias, default=0) >= (size := self._decoder.vocabulary_size):
            message = f"`logit_bias` has a token that the model lacks: it has {size}"
            raise ApiError(400, message, param="logit_bias")
        biases = tuple(((token,), bias) for token, bias in body.logit_bias.items())
        return replace(sampling, sequence_bias=sampling.sequence_bias + biases)

    def _choices(
        self, body: GenerationBody, request: Request, echo: str | None
    ) -> list[CompletionChoice]:
        sampling, choices = request.sampling, []
        # An answer in a chat begins afresh, and a completion goes on from its prompt.
        continues = isinstance(body, CompletionBody) and not self._decoder.has_encoder
        for number in range(body.n):
            seed = None if body.seed is None else (body.seed + number) % 2**63
            text = self._vocabulary.text_after(
                request.prompt if continues else (), stop_texts(body.stop)
            )
            own = replace(request, sampling=replace(sampling, seed=seed))
            choices.append(CompletionChoice(own, text, echo))
        return choices

    def _check_scores(self, choices: Sequence[CompletionChoice]) -> None:
        count = 0
        for request in (choice.request for choice in choices):
            if request.logprobs is not None:
                tokens = request.sampling.max_new_tokens + request.score_prompt * len(
                    request.prompt
                )
                count += min(tokens, self.context_length) * (1 + request.logprobs)
        if count > MAX_SCORES:
            message = f"the answer could have {count} logprobs, and {MAX_SCORES} are allowed"
            raise ApiError(400, f"{message}: ask for fewer tokens or choices", param="logprobs")


def _message(fields: Mapping[str, Any], at: int) -> dict[str, str]:
    message = protocol.convert(fields, protocol.ChatMessage, f"messages[{at}].")
    role, content = message.role, message.content
    return {
        "role": "system" if role == "developer" else role,
        "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
    } | ({"name": message.name} if message.name else {})


def _context(decoder: Decoder, files: ModelFiles) -> int:
    """A graph without a table of positions sets no limit, but a server needs one."""
    if decoder.context_length < Decoder.context_length:
        return decoder.context_length
    config, built = files.json("config.json"), files.json("genai_config.json")
    stated = (
        (config.get("text_config") or config).get("max_position_embeddings"),
        built.get("model", {}).get("context_length"),
    )
    return next((n for n in stated if isinstance(n, int) and n > 0), _UNSTATED_CONTEXT)
