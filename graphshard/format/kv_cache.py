"""What a KV cache is: the inputs that take a model's own outputs of the step before."""

import re
from collections.abc import Iterable, Sequence

_NAME = re.compile(r"(?:past|present)(?:_key_values)?[._]?(.*)", re.IGNORECASE)


def find_caches(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str | None]:
    """Each past among `inputs`, with its present if it has one.

    Only names can tell, since a layer's keys and values, and all layers, have one shape.
    """
    presents = _by_layer(outputs)
    return {past: presents.get(layer) for layer, past in _by_layer(inputs).items()}


def token_axis(past: Sequence[object], present: Sequence[object]) -> int | None:
    """The dimension along which a cache of these shapes grows. A state of fixed size has none."""
    pairs = enumerate(zip(past, present, strict=True)) if len(past) == len(present) else ()
    return next((at for at, (a, b) in pairs if at and a != b and not isinstance(a, int)), None)


def _by_layer(names: Iterable[str]) -> dict[str, str]:
    return {found[1].replace("_", "."): name for name in names if (found := _NAME.fullmatch(name))}
