"""Requests for embeddings, and their answers."""

import base64
from dataclasses import dataclass

from graphshard.errors import InputError
from graphshard.generation.vocabulary import Vocabulary
from graphshard.runtime.session import ShardedSession
from graphshard.serving import protocol
from graphshard.serving.app import EMBEDDINGS
from graphshard.serving.dispatcher import Ticket
from graphshard.serving.encoder import EncoderBatcher
from graphshard.serving.metrics import Metrics
from graphshard.serving.pooling import SentenceModules
from graphshard.serving.protocol import ApiError, EmbeddingBody, Json

MAX_BATCH = 32
MAX_TOKENS = 300_000  # of all inputs of a request
_POOLED, _PER_TOKEN = "sentence_embedding", ("last_hidden_state", "token_embeddings")
_UNSTATED_CONTEXT = 512


def is_encoder(session: ShardedSession, vocabulary: Vocabulary) -> bool:
    names = {output.name for output in session.get_outputs()}
    if "logits" in names:
        return False
    return bool(names & {_POOLED, *_PER_TOKEN} or vocabulary.files.path("modules.json"))


class EmbeddingService:
    def __init__(
        self,
        name: str,
        session: ShardedSession,
        vocabulary: Vocabulary,
        max_batch: int | None,
        max_context: int | None,
        pooling: str | None,
    ) -> None:
        output = _find_output(session, pooling)
        modules = SentenceModules(vocabulary.files, pooling, is_pooled=output == _POOLED)
        self.batcher = EncoderBatcher(session, output, modules.embed, max_batch or MAX_BATCH)
        stated = max_context or modules.max_tokens or vocabulary.context_length or _UNSTATED_CONTEXT
        self.name, self.context_length = name, min(stated, self.batcher.width or stated)
        self.routes = {EMBEDDINGS: self._embed}
        self._vocabulary, self._modules = vocabulary, modules
        self._vocabulary_size = vocabulary.tokenizer.get_vocab_size()
        self.batcher.add(self._encode("a"))
        (trial,) = self.batcher.step()
        if trial.vector is None:
            raise InputError(f"cannot serve embeddings: {trial.error}")
        self._dimensions = len(trial.vector)

    def _embed(self, content: bytes) -> "EmbeddingReply":
        body = protocol.parse(content, EmbeddingBody)
        if body.dimensions not in (None, self._dimensions):
            message = f"`dimensions` is not supported: this model gives {self._dimensions}"
            raise ApiError(400, message, "unsupported_parameter", "dimensions")
        texts, total = [], 0
        for at, given in enumerate(protocol.listed(body.input, "input", protocol.MAX_INPUTS)):
            param = f"input[{at}]"
            tokens = protocol.tokenized(given or [], self._encode, self.context_length, param)
            if min(tokens) < 0 or max(tokens) >= self._vocabulary_size:
                message = f"`{param}` has a token id outside 0 to {self._vocabulary_size - 1}"
                raise ApiError(400, message, param=param)
            if (total := total + len(tokens)) > MAX_TOKENS:
                raise ApiError(400, f"`input` may have {MAX_TOKENS} tokens in all", param="input")
            texts.append(tokens)
        return EmbeddingReply(self.name, texts, body.encoding_format == "base64")

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(self._modules.prepare(text), chat=False)


@dataclass
class EmbeddingReply:
    model: str
    requests: list[list[int]]
    in_base64: bool

    async def answer(self, ticket: Ticket, metrics: Metrics) -> Json:
        data: list[Json] = [{} for _ in self.requests]
        async for index, update in ticket.updates():
            vector = update.vector.astype("<f4")
            form = base64.b64encode(vector).decode() if self.in_base64 else vector.tolist()
            data[index] = {"object": "embedding", "index": index, "embedding": form}
        metrics.prompt_tokens.inc(tokens := sum(map(len, self.requests)))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.model, "usage": usage}


def _find_output(session: ShardedSession, pooling: str | None) -> str:
    outputs = {output.name: output for output in session.get_outputs()}
    others = [name for name, each in outputs.items() if len(each.shape) == 3 and name != "logits"]
    for name in *([] if pooling else [_POOLED]), *_PER_TOKEN, *(others if len(others) == 1 else []):
        if name in outputs:
            return name
    raise InputError(
        f"cannot serve embeddings: no output of the model is its {_PER_TOKEN[0]}; "
        "export it with --task feature-extraction"
    )
