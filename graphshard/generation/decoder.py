"""Feeding a language model token by token, as its inputs and outputs ask for."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphshard.errors import InputError
from graphshard.format.element_types import DTYPES
from graphshard.format.manifest import Boundary
from graphshard.format.sharded import ShardedModel
from graphshard.generation.switches import switch_lengths
from graphshard.runtime.session import Handle, Session
from graphshard.runtime.signature import Argument, Signature
from graphshard.runtime.values import Array, parse_type

IDS = "input_ids"
# The other usual inputs, from the positions of the tokens that are fed.
_SIDE_INPUTS: dict[str, Callable[[range], Any]] = {
    "attention_mask": lambda positions: np.ones((1, positions.stop)),
    "position_ids": lambda positions: [positions],
    "cache_position": lambda positions: positions,
    "token_type_ids": lambda positions: np.zeros((1, len(positions))),
    "use_cache_branch": lambda positions: [positions.start > 0],
}
_CACHE = re.compile(r"(?:past|present)(?:_key_values)?[._]?(.*)", re.IGNORECASE)


class Decoder:
    """One sequence. Its cache stays on the ranks; without one, each step feeds all tokens."""

    def __init__(self, model: ShardedModel, dims: Mapping[str, int]) -> None:
        signature = Signature(model)
        self._inputs = {argument.name: argument for argument in signature.inputs}
        pasts, presents = _by_layer(self._inputs), _by_layer(signature.outputs)
        if lone := [name for layer, name in pasts.items() if layer not in presents]:
            raise InputError(f"cannot generate: no output goes with the input {lone[0]!r}")
        self._presents = {name: presents[layer] for layer, name in pasts.items()}
        known = {*_SIDE_INPUTS, *self._presents}
        self._ids = _find_ids([name for name in self._inputs if name not in known])
        self._logits = _find_logits(signature.outputs, self._inputs[self._ids], presents.values())
        boundaries = {each.name: each for each in model.manifest.inputs}
        self._empty = {
            name: _empty_cache(self._inputs[name], boundaries[name], self._inputs[self._ids], dims)
            for name in self._presents
        }
        self._switches = switch_lengths(model.proto.graph, self._example)
        self._cache: Mapping[str, Array | Handle] = self._empty
        self._cached = 0

    def next_logits(self, session: Session, tokens: Sequence[int]) -> Array:
        """The scores of the token after `tokens`, which extend those of the last call."""
        if any(self._cached < length <= len(tokens) for length in self._switches):
            self._cache, self._cached = self._empty, 0
        positions, presents = range(self._cached, len(tokens)), list(self._presents.values())
        feed = self._feed(positions, tokens[self._cached :])
        name, many = self._logits.name, len(positions) > 1 and len(self._logits.shape) != 2
        keep = [*presents, name] if many else presents
        logits, *cache = session.run([name, *presents], {**feed, **self._cache}, keep=keep)
        self._cache = dict(zip(self._presents, cache, strict=True))
        self._cached = len(tokens) if cache else 0
        last: Array = logits.take(-1, axis=-2) if many else logits
        return last.ravel()

    def _feed(self, positions: range, tokens: Sequence[int]) -> dict[str, Array]:
        given = {name: _SIDE_INPUTS[name](positions) for name in self._inputs.keys() & _SIDE_INPUTS}
        given[self._ids] = [tokens]
        return {name: _as_input(content, self._inputs[name]) for name, content in given.items()}

    def _example(self, positions: range) -> dict[str, Array]:
        """Inputs with the shapes of a step."""
        pasts = {
            name: np.broadcast_to(np.nan, [size or positions.start for size in empty.shape])
            for name, empty in self._empty.items()
        }
        return self._feed(positions, [0] * len(positions)) | pasts


def _by_layer(names: Iterable[str]) -> dict[str, str]:
    return {found[1].replace("_", "."): name for name in names if (found := _CACHE.fullmatch(name))}


def _find_ids(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    usual = ", ".join([IDS, *_SIDE_INPUTS])
    unknown = [name for name in names if name != IDS]
    cause = f"nothing is known to feed {unknown[-1]!r}" if unknown else "no input takes token ids"
    raise InputError(f"cannot generate: {cause}; a decoder takes {usual} and past_*")


def _find_logits(outputs: Mapping[str, Argument], ids: Argument, cache: Iterable[str]) -> Argument:
    if "int" not in ids.type or len(ids.shape) != 2:
        raise InputError(f"cannot generate: the input {ids.name!r} is no matrix of token ids")
    found = [name for name in outputs if "logits" in name.lower()]
    if len(found) != 1:
        others = ", ".join(sorted(outputs.keys() - set(cache)))
        raise InputError(
            f"cannot generate: one output must be the `logits` of a language model, "
            f"but the model has {others}"
        )
    return outputs[found[0]]


def _empty_cache(past: Argument, known: Boundary, ids: Argument, dims: Mapping[str, int]) -> Array:
    """Inference may know a size, such as a head's, that the model declares by name only."""
    inferred = known.spec.shape if known.spec else past.shape
    shape: list[int] = []
    unknown = []
    for at, (declared, size) in enumerate(zip(past.shape, inferred, strict=True)):
        if isinstance(size, int):
            shape.append(size)
        elif not at or (declared and declared == ids.shape[0]):
            shape.append(1)
        elif isinstance(declared, str) and declared in dims:
            shape.append(dims[declared])
        else:
            shape.append(0)
            unknown.append(str(declared))
    if len(unknown) != 1:
        cause = f"give all but one of {', '.join(unknown)} with --dim" if unknown else "none grows"
        raise InputError(f"cannot tell which dimension of {past.name!r} counts tokens: {cause}")
    return np.zeros(shape, _dtype(past))


def _as_input(content: Any, argument: Argument) -> Array:
    array = np.asarray(content).astype(_dtype(argument))
    return array if argument.shape else array.reshape(())


def _dtype(argument: Argument) -> np.dtype[Any]:
    code = parse_type(argument.type).tensor_type.elem_type
    if code not in DTYPES:
        raise InputError(f"cannot generate: the input {argument.name!r} is a {argument.type}")
    return DTYPES[code]
