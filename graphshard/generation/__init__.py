"""`generate`: text from a sharded language model."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.format.sharded import ShardedModel
from graphshard.generation.decoder import Decoder
from graphshard.generation.sampling import Sampler, Sampling
from graphshard.runtime.rpc.ranks import checking
from graphshard.runtime.session import Session

if TYPE_CHECKING:
    from graphshard.generation.vocabulary import Vocabulary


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
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int = 0,
    eos: Iterable[int] | None = None,
    generation_config: bool = True,
    dims: Mapping[str, int] | None = None,
    on_text: Callable[[str], object] = lambda text: None,
    **options: Any,
) -> Generation:
    """Continue `prompt`, which is text or token ids. `options` are those of `Session`.

    `tokenizer` is a folder or a name on the Hugging Face Hub. `chat` puts the prompt in its chat
    template. `eos` replaces its end-of-text tokens. Its generation_config.json gives the settings
    that are not given here, unless `generation_config` is false. `dims` gives sizes of the cache
    that the model leaves open. `on_text` is called with each piece of text as it comes.
    """
    with checking(options.get("transport"), options.get("provider")):
        if isinstance(model, Session) and any(options.values()):
            raise InputError(f"an open Session has its options already: leave out {min(options)}")
        given = _given(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            eos_token_id=None if eos is None else tuple(eos),
        )
        path = model.path if isinstance(model, Session) else model
        decoder = Decoder(ShardedModel.load(path), dims or {})
        vocabulary = None if tokenizer is None else _vocabulary(tokenizer)
        tokens = _encode(prompt, vocabulary, chat)
        sampler = Sampler(_sampling(given, vocabulary, generation_config), tokens)
    pieces = []
    with nullcontext(model) if isinstance(model, Session) else Session(model, **options) as session:
        chosen = _continue(sampler, decoder, session)
        for piece in vocabulary.stream(tokens, chosen) if vocabulary else ("" for _ in chosen):
            if piece:
                pieces.append(piece)
                on_text(piece)
    return Generation("".join(pieces), sampler.new_tokens, sampler.ended)


def _continue(sampler: Sampler, decoder: Decoder, session: Session) -> Iterator[int]:
    """The new tokens as they come, but for an end-of-text token."""
    while not sampler.finished:
        try:
            logits = decoder.next_logits(session, sampler.tokens)
        except InputError as error:
            length = len(sampler.tokens)
            raise InputError(f"the model cannot go on from {length} tokens: {error}") from None
        token = sampler.choose(logits)
        if not sampler.ended:
            yield token


def _given(**settings: Any) -> dict[str, Any]:
    given = {name: value for name, value in settings.items() if value is not None}
    greedy = not Sampling(**given).temperature
    for name in "top_k", "top_p", "min_p":
        if greedy and name in given:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} is for sampling: give it with a --temperature above 0")
    return given


def _sampling(given: dict[str, Any], vocabulary: Vocabulary | None, follow: bool) -> Sampling:
    if not vocabulary:
        return Sampling(**given)
    if "eos_token_id" not in given:
        given = given | {"eos_token_id": tuple(sorted(vocabulary.end_tokens()))}
    return vocabulary.generation_config.fill(given) if follow else Sampling(**given)


def _vocabulary(tokenizer: PathLike) -> Vocabulary:
    from graphshard.generation.vocabulary import Vocabulary  # needs the extra

    return Vocabulary(tokenizer)


def _encode(prompt: str | Sequence[int], vocabulary: Vocabulary | None, chat: bool) -> list[int]:
    if isinstance(prompt, str):
        if not vocabulary:
            raise InputError("a prompt of text needs a tokenizer: give its folder or its name")
        prompt = vocabulary.encode(prompt, chat=chat)
    elif chat:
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
