"""The prompts of a contender's runs."""

import itertools
from collections.abc import Iterator


def prompts(prompt: list[int]) -> Iterator[list[int]]:
    """Each starts with another token, so that no contender reuses the cache of the last."""
    return ([first, *prompt[1:]] for first in itertools.count(prompt[0]))
