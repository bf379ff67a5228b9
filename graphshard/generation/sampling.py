"""Choosing the next token from a model's logits, by the rules of transformers, in their order."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphshard.errors import InputError

Tokens = tuple[int, ...]
Scores = NDArray[np.float32]
_FLOAT = np.finfo(np.float32)
_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    """How one request's tokens are chosen, under the names of generation_config.json."""

    max_new_tokens: int = 128
    eos_token_id: Tokens = ()
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    #: None for fresh randomness.
    seed: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    sequence_bias: tuple[tuple[Tokens, float], ...] = ()
    bad_words_ids: tuple[Tokens, ...] = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    min_length: int = 0
    #: Replaces `min_length`, which counts the prompt too.
    min_new_tokens: int | None = None
    forced_bos_token_id: Tokens = ()
    forced_eos_token_id: Tokens = ()
    #: After how many new tokens the end grows likelier, and by what factor a token.
    exponential_decay_length_penalty: tuple[int, float] | None = None
    remove_invalid_values: bool = False
    #: What the decoder of an encoder-decoder goes on from.
    decoder_start_token_id: Tokens = ()

    def __post_init__(self) -> None:
        for name, valid, wanted in (
            ("max_new_tokens", self.max_new_tokens >= 0, "0 or more"),
            ("temperature", 0 <= self.temperature < math.inf, "0 for greedy, or more to sample"),
            ("top_k", self.top_k is None or self.top_k >= 1, "1 or more"),
            ("top_p", 0 <= self.top_p <= 1, "a number from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "a number from 0 to 1"),
            ("seed", self.seed is None or self.seed >= 0, "0 or more"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "a number above 0"),
        ):
            if not valid:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} is {getattr(self, name)}: give {wanted}")

    @property
    def is_plain(self) -> bool:
        """Whether each token is simply the one with the greatest logit."""
        inert = "max_new_tokens", "eos_token_id", "decoder_start_token_id", "seed"
        inert_when_greedy = "top_k", "top_p", "min_p"
        return self == Sampling(**{n: getattr(self, n) for n in (*inert, *inert_when_greedy)})


class Sampler:
    """One sequence: its tokens so far, and a random stream of its own."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self.sampling = sampling
        self.tokens: list[int] = []
        self._prompt_length = len(prompt)
        self._random = np.random.default_rng(sampling.seed)
        self._draw = self._random.random()
        self._seen: set[int] = set()
        self._followers: defaultdict[Tokens, set[int]] = defaultdict(set)  # of each n-gram's start
        for token in prompt:
            self._append(token)

    @property
    def ended(self) -> bool:
        """Whether the last token chosen is an end-of-text token."""
        return self.count > 0 and self.tokens[-1] in self.sampling.eos_token_id

    @property
    def finished(self) -> bool:
        return self.ended or self.count >= self.sampling.max_new_tokens

    def pick(self, logits: NDArray[np.generic]) -> int | None:
        """The next token, unless no score is finite. It changes nothing."""
        scores = self.scores(logits)
        if not math.isfinite(scores.max()):
            return None
        if not self.sampling.temperature:
            return int(scores.argmax())
        return _token_at(probabilities(scores, self.sampling), self._draw)

    def append(self, token: int) -> None:
        """Go on with `token`, whichever rank has picked it."""
        self._append(token)
        if self.sampling.temperature:
            self._draw = self._random.random()

    def scores(self, logits: NDArray[np.generic]) -> Scores:
        """`logits` with the biases and penalties, and -inf for tokens that may not come next."""
        sampling, scores = self.sampling, logits.astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for words, bias in sampling.sequence_bias:
                if self._ends_with(words[:-1]):
                    scores[_among(words[-1:], scores)] += bias
            if (penalty := sampling.repetition_penalty) != 1:
                seen = _among(self._seen, scores)
                old = scores[seen]
                scores[seen] = np.where(old < 0, old * penalty, old / penalty)
            scores[_among(self._banned(), scores)] = -np.inf
            if forced := self._forced():
                scores[:] = -np.inf
                scores[_among(forced, scores)] = 0
            if sampling.remove_invalid_values:
                np.nan_to_num(scores, copy=False)
            if sampling.exponential_decay_length_penalty:
                self._hasten_end(scores, *sampling.exponential_decay_length_penalty)
        scores[_among(self._suppressed(), scores)] = -np.inf
        return scores

    def _banned(self) -> list[int]:
        sampling, ends = self.sampling, self.sampling.eos_token_id
        banned = [
            words[-1]
            for words in sampling.bad_words_ids
            if self._ends_with(words[:-1]) and not (len(words) == 1 and words[0] in ends)
        ]
        if sampling.no_repeat_ngram_size > 0:
            banned += self._followers.get(self._last(sampling.no_repeat_ngram_size - 1), ())
        least = sampling.min_new_tokens
        if self.count < (sampling.min_length - self._prompt_length if least is None else least):
            banned += ends
        return banned

    def _forced(self) -> Tokens:
        sampling = self.sampling
        if sampling.forced_eos_token_id and self.count == sampling.max_new_tokens - 1:
            return sampling.forced_eos_token_id
        return sampling.forced_bos_token_id if len(self.tokens) == 1 else ()

    def _hasten_end(self, scores: Scores, start: int, factor: float) -> None:
        if self.count > start:
            ends = _among(self.sampling.eos_token_id, scores)
            ends = ends[np.isfinite(scores[ends])]
            raised = scores[ends] + abs(scores[ends]) * (np.power(factor, self.count - start) - 1)
            scores[ends] = np.nan_to_num(raised.astype(np.float32))

    def _suppressed(self) -> Tokens:
        sampling = self.sampling
        first_free = int(self._prompt_length == 1 and bool(sampling.forced_bos_token_id))
        at_begin = sampling.begin_suppress_tokens if self.count == first_free else ()
        return (*sampling.suppress_tokens, *at_begin)

    @property
    def count(self) -> int:
        """Of the new tokens."""
        return len(self.tokens) - self._prompt_length

    def _last(self, count: int) -> Tokens:
        return tuple(self.tokens[-count:]) if count else ()

    def _ends_with(self, tokens: Tokens) -> bool:
        return self._last(len(tokens)) == tokens

    def _append(self, token: int) -> None:
        if 0 < (size := self.sampling.no_repeat_ngram_size) <= len(self.tokens) + 1:
            self._followers[self._last(size - 1)].add(token)
        self._seen.add(token)
        self.tokens.append(token)


def probabilities(scores: Scores, sampling: Sampling) -> Scores:
    """Each token's chance at a temperature above 0, after top-k, top-p and min-p."""
    temperature = min(max(sampling.temperature, float(_FLOAT.tiny)), float(_FLOAT.max))
    with np.errstate(over="ignore"):
        weights: Scores = np.exp((scores - scores.max()) / np.float32(temperature))
    if (k := sampling.top_k) and k < len(scores):
        weights *= scores >= np.partition(scores, -k)[-k]
    if sampling.top_p < 1:
        rising = np.sort(weights)  # many times faster than sorting the tokens
        mass = rising.cumsum(dtype=np.float64)
        dropped = int(mass[:-1].searchsorted((1 - sampling.top_p) * mass[-1], side="right"))
        least = rising[dropped]
        weights *= weights >= least
        weights[np.flatnonzero(weights == least)[: dropped - rising.searchsorted(least)]] = 0
    if sampling.min_p:
        weights *= weights >= sampling.min_p  # the likeliest token weighs 1
    weights /= weights.sum()
    return weights


def _token_at(chances: Scores, share: float) -> int:
    """Where the running sum of `chances` passes `share`. Summing blocks first is faster."""
    starts = np.arange(0, len(chances), _BLOCK)
    ends = np.add.reduceat(chances, starts).cumsum(dtype=np.float64)
    block = int(ends.searchsorted(target := share * ends[-1], side="right"))
    inside = chances[starts[block] :][:_BLOCK].cumsum(dtype=np.float64)
    rest = min(target - (ends[block - 1] if block else 0), np.nextafter(inside[-1], 0))
    return int(starts[block] + inside.searchsorted(rest, side="right"))


def no_choice(length: int, *, finite: bool) -> str:
    cause = "leave no token that the settings allow" if finite else "are not finite"
    return f"the model's logits after {length} tokens {cause}"


def log_probabilities(
    logits: NDArray[np.generic], token: int, count: int
) -> tuple[float, list[tuple[int, float]]]:
    """That of `token`, and the `count` likeliest tokens with theirs."""
    scores = logits.astype(np.float32)
    with np.errstate(invalid="ignore"):
        scores -= scores.max()
    total = math.log(np.exp(scores).sum(dtype=np.float64))
    count = min(count, len(scores))
    likeliest = np.argpartition(-scores, count - 1)[:count].tolist() if count else []
    top = [(each, float(scores[each]) - total) for each in likeliest]
    return float(scores[token]) - total, sorted(top, key=lambda pair: (-pair[1], pair[0]))


def _among(tokens: Iterable[int], scores: Scores) -> NDArray[np.int64]:
    """A tokenizer may have tokens that the model has no score for."""
    found = np.fromiter(tokens, np.int64)
    return found[(found >= 0) & (found < len(scores))]
