"""What is asked of a `Batcher`, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphshard.errors import GraphshardError
from graphshard.generation.sampling import Sampling

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    #: Has `max_new_tokens`, and the end-of-text tokens as `eos_token_id`.
    sampling: Sampling = field(default_factory=Sampling)
    #: Asks for log-probabilities, with those of so many of the likeliest tokens in each place.
    logprobs: int | None = None
    #: Asks for them of the prompt's own tokens too.
    score_prompt: bool = False


class Logprobs(NamedTuple):
    """By the model's own logits, before any temperature or penalty."""

    logprob: float
    top: list[tuple[int, float]]  # token and log-probability, the likeliest first


@dataclass
class Update:
    """What is new of one request. The one with a `finish_reason` or an `error` is its last."""

    id: int
    #: After "stop", the last of them is the end-of-text token.
    tokens: list[int] = field(default_factory=list)
    #: One for each of `tokens`, if asked for.
    logprobs: list[Logprobs] = field(default_factory=list)
    #: In the first update, if asked for: one for each token of the prompt but its first.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    #: How many of the prompt's tokens came from the prefix cache.
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: GraphshardError | None = None
