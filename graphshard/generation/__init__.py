"""`generate`: text from a sharded language model."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphshard.errors import InputError, RunError
from graphshard.format.files import PathLike
from graphshard.format.sharded import ShardedModel
from graphshard.generation.decoder import Decoder
from graphshard.runtime.rpc.ranks import checking
from graphshard.runtime.session import Session
from graphshard.runtime.values import Array


@dataclass(frozen=True)
class Generation:
    """What follows the prompt. If `ended`, the last of `tokens` is an end-of-text token."""

    text: str
    tokens: list[int]
    ended: bool

    def __str__(self) -> str:
        return self.text


def generate(
    model: PathLike | Session,
    prompt: str | Sequence[int],
    *,
    tokenizer: PathLike | None = None,
    chat: bool = False,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int = 0,
    eos: Iterable[int] | None = None,
    dims: Mapping[str, int] | None = None,
    on_text: Callable[[str], object] = lambda text: None,
    **options: Any,
) -> Generation:
    """Continue `prompt`, which is text or token ids. `options` are those of `Session`.

    `tokenizer` is a folder or a name on the Hugging Face Hub. `chat` puts the prompt in its chat
    template. `eos` replaces its end-of-text tokens. `dims` gives sizes of the cache that the model
    leaves open. `on_text` is called with each piece of text as it comes.
    """
    with checking(options.get("transport"), options.get("provider")):
        if max_new_tokens < 0:
            raise InputError(f"--max-new-tokens is {max_new_tokens}: give 0 or more")
        if isinstance(model, Session) and any(options.values()):
            raise InputError(f"an open Session has its options already: leave out {min(options)}")
        choose = _sampler(temperature, top_k, seed)
        path = model.path if isinstance(model, Session) else model
        decoder = Decoder(ShardedModel.load(path), dims or {})
        tokens, decode, own_ends = _read_prompt(prompt, tokenizer, chat)
    start, ends, pieces = len(tokens), own_ends if eos is None else set(eos), list[str]()
    with nullcontext(model) if isinstance(model, Session) else Session(model, **options) as session:
        for _ in range(max_new_tokens):
            tokens.append(choose(_next_logits(decoder, session, tokens)))
            if tokens[-1] in ends:
                return Generation("".join(pieces), tokens[start:], ended=True)
            if piece := decode(tokens[-1]):
                pieces.append(piece)
                on_text(piece)
    return Generation("".join(pieces), tokens[start:], ended=False)


def _read_prompt(
    prompt: str | Sequence[int], tokenizer: PathLike | None, chat: bool
) -> tuple[list[int], Callable[[int], str], set[int]]:
    """The prompt's tokens, what turns the next ones into text, and the end-of-text tokens."""
    if not isinstance(prompt, str):
        tokens = _token_ids(prompt, chat)
        if tokenizer is None:
            return tokens, lambda token: "", set()
    elif tokenizer is None:
        raise InputError("a prompt of text needs a tokenizer: give its folder or its name")
    from graphshard.generation.vocabulary import Vocabulary  # needs the extra

    vocabulary = Vocabulary(tokenizer)
    if isinstance(prompt, str):
        tokens = _token_ids(vocabulary.encode(prompt, chat=chat), chat=False)
    return tokens, vocabulary.stream(tokens), vocabulary.end_tokens()


def _token_ids(prompt: Sequence[int], chat: bool) -> list[int]:
    if chat:
        raise InputError("a chat template needs a prompt of text, not of token ids")
    try:
        tokens = list(map(operator.index, prompt))
    except TypeError:
        raise InputError("give one prompt, as text or as a list of token ids") from None
    if not tokens:
        raise InputError("the prompt is empty: the model needs a token to go on from")
    if not 0 <= min(tokens) <= max(tokens) < 2**31:
        raise InputError("the prompt has a token id that is out of range")
    return tokens


def _next_logits(decoder: Decoder, session: Session, tokens: list[int]) -> Array:
    try:
        logits = decoder.next_logits(session, tokens).astype(np.float64)
    except InputError as error:
        raise InputError(f"the model cannot go on from {len(tokens)} tokens: {error}") from None
    if not math.isfinite(logits.max()):
        raise RunError(f"the model's logits after {len(tokens)} tokens are not finite")
    return logits


def _sampler(temperature: float, top_k: int | None, seed: int) -> Callable[[Array], int]:
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature is {temperature}: give 0 for greedy, or more to sample")
    if top_k is not None and (top_k < 1 or not temperature):
        raise InputError(f"--top-k is {top_k}: give 1 or more, with a --temperature above 0")
    if seed < 0:
        raise InputError(f"--seed is {seed}: give 0 or more")
    random = np.random.default_rng(seed)

    def choose(logits: Array) -> int:
        if not temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) / temperature)
        if top_k and top_k < len(logits):
            weights[np.argpartition(logits, -top_k)[:-top_k]] = 0
        return int(random.choice(len(weights), p=weights / weights.sum()))

    return choose
