"""A sharded model's own inputs and outputs, and the checks of what a user feeds it."""

import difflib
import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import onnx

from graphshard.errors import AssumptionError, InputError
from graphshard.format.element_types import DTYPES
from graphshard.format.sharded import ShardedModel
from graphshard.runtime.values import Array, dtype_name, type_name
from graphshard.sharding.size import Size, evaluate, static, symbols

Shape = tuple[int, ...]
_LISTED_NAMES = 10


@dataclass(frozen=True)
class Argument:
    """An input or output, with the fields of onnxruntime's NodeArg."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelSignature:
    def __init__(self, model: ShardedModel) -> None:
        graph, manifest = model.proto.graph, model.manifest
        kinds = {info.name: info.type for info in graph.input}
        defaults = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        self._kinds = {b.name: kinds[b.name] for b in manifest.inputs}
        self._frozen = {each.name for each in manifest.frozen}
        held = [(w.name, w.dtype, static(w.spec.shape)) for w in manifest.weights if w.overridable]
        for name, dtype, shape in (*held, *map(astuple, manifest.frozen)):
            self._kinds[name] = onnx.helper.make_tensor_type_proto(dtype, shape)
            defaults[name] = shape
        self._arguments = {name: _argument(name, kind) for name, kind in self._kinds.items()}
        self._defaults = {name: defaults[name] for name in self._kinds if name in defaults}
        self._symbols = manifest.symbols
        places = defaultdict(list)
        for end in manifest.inputs:
            for dim, size in enumerate(end.spec.shape if end.spec else ()):
                places[size].append((end.name, dim))
        self._tied = [(size, symbols(size), where) for size, where in places.items()]
        self._declared = {
            name: [(dim, size) for dim, size in enumerate(a.shape) if isinstance(size, int)]
            for name, a in self._arguments.items()
            if self._kinds[name].tensor_type.HasField("shape")
        }
        self.inputs = [a for name, a in self._arguments.items() if name not in self._defaults]
        self.overridable = [self._arguments[name] for name in self._defaults]
        self.outputs = {info.name: _argument(info.name, info.type) for info in graph.output}

    def check_known(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._kinds:
                raise InputError(f"the model has no input {name!r}; {_hint(name, self._kinds)}")

    def check_names(self, names: Collection[str]) -> None:
        self.check_known(names)
        for name in self._frozen.intersection(names):
            raise AssumptionError(
                f"the default of input {name!r} has become a constant; {AssumptionError.ADVICE}"
            )
        self.check_complete(names)

    def check_complete(self, names: Collection[str]) -> None:
        required = (a.name for a in self.inputs if not a.type.startswith("optional"))
        if missing := [name for name in required if name not in names]:
            raise InputError(f"these inputs are missing: {_listed(missing)}")

    def convert(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """`feed` as arrays of the inputs' types, with None for each optional input left out."""
        absent = {a.name: None for a in self.inputs if a.type.startswith("optional")}
        return absent | {name: _convert(name, v, self._kinds[name]) for name, v in feed.items()}

    def is_tensor(self, name: str) -> bool:
        return self._kinds[name].HasField("tensor_type")

    def check_type(self, name: str, given: str) -> None:
        if (expected := self._arguments[name].type) not in (given, f"optional({given})"):
            raise InputError(f"input {name!r} must be {expected}, not {given}")

    def check_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """Returns the value of each of the manifest's symbols."""
        for name, shape in shapes.items():
            self._check_declared(name, shape)
        shapes = {**self._defaults, **shapes}
        sizes = {
            symbol: shapes[name][dim]
            for symbol, (name, dim) in self._symbols.items()
            if dim < len(shapes.get(name, ()))
        }
        for size, used, places in self._tied:
            expected = evaluate(size, sizes, 0) if used <= sizes.keys() else None
            for name, dim in places if expected is not None else ():
                if dim < len(shape := shapes.get(name, ())) and shape[dim] != expected:
                    raise AssumptionError(
                        f"input {name!r} has shape {list(shape)}, but its dimension {dim} "
                        f"must be {expected}{self._reason(size, shapes)}; {AssumptionError.ADVICE}"
                    )
        return sizes

    def select(self, names: Sequence[str] | None) -> list[str]:
        """The outputs that `run` was asked for."""
        if isinstance(names, str):
            raise InputError(f"give the outputs as a list, such as [{names!r}], or None for all")
        for name in names or ():
            if name not in self.outputs:
                raise InputError(f"the model has no output {name!r}; {_hint(name, self.outputs)}")
        return list(names or self.outputs)

    def match(self, patterns: Iterable[str]) -> set[str]:
        """The outputs that `keep` names, each by an exact name or else a glob."""
        found = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            names = [pattern] if pattern in self.outputs else fnmatch.filter(self.outputs, pattern)
            if not names:
                raise InputError(
                    f"keep={pattern!r} names no output; {_hint(pattern, self.outputs)}"
                )
            found.update(names)
        return found

    def _check_declared(self, name: str, shape: Shape) -> None:
        declared, fixed = self._arguments[name].shape, self._declared.get(name)
        if fixed is not None and (
            len(shape) != len(declared) or [dim for dim, size in fixed if shape[dim] != size]
        ):
            spelled = ", ".join("?" if size is None else str(size) for size in declared)
            raise InputError(f"input {name!r} must have shape [{spelled}], not {list(shape)}")

    def _reason(self, size: Size, shapes: Mapping[str, Shape]) -> str:
        sources = dict.fromkeys(self._symbols[symbol][0] for symbol in sorted(symbols(size)))
        told = " and ".join(f"{name!r} has shape {list(shapes[name])}" for name in sources)
        return f" ({size}), as {told}" if told else ""


def _argument(name: str, kind: onnx.TypeProto) -> Argument:
    shape: list[int | str | None] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]
    return Argument(name, type_name(kind), shape)


def _convert(name: str, item: Any, kind: onnx.TypeProto) -> Any:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return _to_array(name, item, kind.tensor_type.elem_type)
        case "optional_type":
            return None if item is None else _convert(name, item, kind.optional_type.elem_type)
        case "sequence_type" if isinstance(item, list | tuple):
            return [_convert(name, element, kind.sequence_type.elem_type) for element in item]
        case "sequence_type":
            raise InputError(f"input {name!r} must be a list of arrays")
    raise InputError(f"input {name!r} is a {type_name(kind)}, which cannot be sent to ranks")


def _to_array(name: str, item: Any, code: int) -> Array:
    try:
        array = np.asarray(item)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if code == onnx.TensorProto.STRING:
        if array.dtype.kind == "S" or all(isinstance(text, str) for text in array.flat):
            return array.astype(str).astype(object)
        raise InputError(f"input {name!r} must hold strings, not {array.dtype}")
    if code not in DTYPES:
        kind = onnx.TensorProto.DataType.Name(code).lower()
        raise InputError(f"input {name!r} is of type {kind}, which cannot be sent to ranks")
    dtype = DTYPES[code]
    if dtype.kind == "V" and array.dtype == np.dtype((np.void, dtype.itemsize)):
        array = array.view(dtype)  # .npz files store bfloat16 as raw bytes
    elif isinstance(item, list | tuple | int | float) and _fits(array, dtype):
        array = array.astype(dtype)  # Python's numbers have no width
    if dtype_name(array.dtype) != dtype_name(dtype):
        raise InputError(
            f"input {name!r} must be {dtype}, not {array.dtype}: convert it with .astype('{dtype}')"
        )
    return np.array(array, dtype, order="C", copy=None if array.flags.aligned else True)


def _fits(array: Array, dtype: np.dtype[Any]) -> bool:
    if array.dtype.kind not in "biuf":
        return False
    with np.errstate(all="ignore"):
        return dtype.kind in "fV" or np.array_equal(array.astype(dtype), array)


def _hint(name: object, names: Collection[str]) -> str:
    near = difflib.get_close_matches(str(name), names, 1)
    guess = f"did you mean {near[0]!r}? It" if near else "it"
    return f"{guess} has {_listed(list(names)) or 'none'}"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(map(repr, names[:_LISTED_NAMES])) + more
