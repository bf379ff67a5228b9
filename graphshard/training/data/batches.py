"""Checking a batch against the model, and cutting it into micro-batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format.element_types import DTYPES
from graphshard.graph.facts import shape_of
from graphshard.graph.op import Op, op_name
from graphshard.graph.recorded_task import DECODER_INPUT, DECODER_TOKENS, HIDDEN_STATES, POSITIONS
from graphshard.passes.training.add_loss import IGNORED_LABEL
from graphshard.runtime.values import Array
from graphshard.sharding.size import Shape, substitute
from graphshard.training.compile.task import Task
from graphshard.training.data.padding import Padding
from graphshard.training.data.pairs import flatten_pairs
from graphshard.training.settings import CONTRASTIVE, OUTPUT_LOSS

LABELS = "labels"
Batch = Mapping[str, Any]


class MicroBatch(NamedTuple):
    """A micro-batch. Labels are aligned with the output, and `counts` weigh the loss."""

    inputs: dict[str, Array]
    labels: Array | None
    counts: Array


class _Expected(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape | None


class Batches:
    def __init__(self, task: Task) -> None:
        program, self._loss = task.manager.context.program, task.loss
        self._task = task
        graph, self._accumulate = program.graph, task.settings.accumulate
        self._origins = {
            symbol: (value.name or "", dim)
            for symbol, (value, dim) in program.symbols.origins.items()
            if value in graph.inputs and dim is not None
        }
        measured = {name for name, _ in self._origins.values()}
        self._inputs = {
            value.name or "": _expected(value)
            for value in graph.inputs
            if is_read(value) or value.name in measured
        }
        self._tables = [(value.name or "", n) for value in graph.inputs for n in _looked_up(value)]
        self.padding = Padding(graph, task.cache)
        self._output = _expected(graph.outputs[0])
        self._reads_hidden_states = graph.outputs[0].name in HIDDEN_STATES
        own = self._loss.startswith(OUTPUT_LOSS) or self._loss == CONTRASTIVE
        labels = () if own else POSITIONS if self._loss == "span" else (LABELS,)
        self.names = list(dict.fromkeys([*self._inputs, *labels]))
        self._decoder_tokens = _decoder_tokens(task.model) if DECODER_INPUT in self.names else None

    def completed(self, batch: Batch, where: str = "the batch") -> Batch:
        """With the inputs that follow from the others."""
        if not isinstance(batch, Mapping):
            raise InputError(f"{where} is a {type(batch).__name__}: give a dict of arrays by name")
        if self._decoder_tokens and DECODER_INPUT not in batch and LABELS in batch:
            labels = _array(f"{LABELS!r} in {where}", batch[LABELS])
            batch = {**batch, DECODER_INPUT: _shifted_right(labels, *self._decoder_tokens)}
        self.padding.refuse_pasts(batch, where)
        if (ids := self._task.cache.ids) in batch and self.padding.optional - batch.keys():
            batch = {**self.padding.defaults(_array(f"{ids!r} in {where}", batch[ids])), **batch}
        return batch

    def arrays(self, batch: Batch, where: str = "the batch") -> dict[str, Array]:
        """The arrays that training reads, which all have the same number of rows."""
        require(self.names, batch := self.completed(batch, where), where)
        found = {name: _array(f"{name!r} in {where}", batch[name]) for name in self.names}
        rows = {name: len(array) for name, array in found.items() if array.ndim}
        if len(set(rows.values())) > 1:
            told = ", ".join(f"{name!r} has {count}" for name, count in rows.items())
            raise InputError(f"the arrays in {where} differ in their numbers of rows: {told}")
        if not any(rows.values()):
            raise InputError(f"{where} has no rows")
        return found

    def parts(self, batch: Batch, count: int | None = None) -> list[MicroBatch]:
        """The micro-batches. There are fewer than asked for where some would be empty."""
        arrays = self.arrays(batch)
        rows = rows_of(arrays)
        cuts = np.array_split(np.arange(rows), min(count or self._accumulate, rows))
        return [self._part(take(arrays, slice(cut[0], cut[-1] + 1))) for cut in cuts]

    def loss_over(
        self, parts: Iterable[MicroBatch], evaluate: Callable[[MicroBatch], Sequence[float]]
    ) -> float:
        """The loss that `parts` would have as one batch."""
        sums, counts, weighing = [], list[Array](), self._task.evaluation_weighing
        for part in parts:
            if counts:
                weighing.require_parts("evaluating several batches", "Give one batch")
            sums.append(evaluate(part))
            counts.append(weighing.count(part.inputs) if weighing.counter else part.counts)
        if not counts or not (shares := weighing.shares(counts)).any():
            raise InputError("there is nothing to evaluate: no batch, or only ignored labels")
        return float(np.sum(sums, axis=0) @ shares)

    def _part(self, arrays: dict[str, Array]) -> MicroBatch:
        pairs = None
        if self._loss == CONTRASTIVE:
            arrays, pairs = flatten_pairs(arrays, {n: w.shape for n, w in self._inputs.items()})
        inputs = {n: _convert(n, arrays[n], want.dtype) for n, want in self._inputs.items()}
        sizes = {
            symbol: inputs[name].shape[dim]
            for symbol, (name, dim) in self._origins.items()
            if dim < inputs[name].ndim
        }
        for name, want in self._inputs.items():
            if want.shape is not None:
                _check_shape(name, inputs[name], _known(want.shape, sizes))
        self.padding.check(inputs, arrays.get(LABELS))
        for name, length in self._tables:
            if (wrong := inputs[name][(inputs[name] < -length) | (inputs[name] >= length)]).size:
                raise InputError(
                    f"{name!r} holds {wrong[0]}, which is out of range for a table of {length} rows"
                )
        if self._loss.startswith(OUTPUT_LOSS):
            return MicroBatch(inputs, None, self._task.weighing.count(inputs))
        if pairs is not None:
            return MicroBatch(inputs, pairs, np.array([np.count_nonzero(pairs != IGNORED_LABEL)]))
        shape = _known(self._output.shape or (), sizes)
        if self._loss == "span":
            labels = _span_labels(arrays, shape)
            return MicroBatch(inputs, labels, np.count_nonzero(labels != IGNORED_LABEL, axis=0))
        if len(shape) == 3 and (self._task.head.classes or self._reads_hidden_states):
            _check_token_labels(arrays[LABELS], shape, has_head=not self._reads_hidden_states)
        if self._loss in ("mse", "bce"):
            labels = self._targets(arrays[LABELS], shape)
            return MicroBatch(inputs, labels, np.array([labels.size]))
        labels = self._classes(arrays[LABELS], shape)
        return MicroBatch(inputs, labels, np.array([np.count_nonzero(labels != IGNORED_LABEL)]))

    def _targets(self, labels: Array, shape: Shape) -> Array:
        labels = _convert(LABELS, labels, np.promote_types(self._output.dtype, np.float32))
        if labels.shape == shape[:-1] and shape[-1:] == (1,):
            labels = labels[..., None]
        _check_shape(LABELS, labels, shape)
        if self._loss == "bce" and (wrong := labels[(labels < 0) | (labels > 1)]).size:
            raise InputError(f"{LABELS!r} holds {wrong[0]}, but bce takes numbers from 0 to 1")
        return labels

    def _classes(self, labels: Array, shape: Shape) -> Array:
        if labels.shape == (*shape[:-1], 1):
            labels = labels[..., 0]
        elif labels.shape == shape:
            raise InputError(
                f"{LABELS!r} has shape {list(shape)}, a number for each class, but {self._loss} "
                "takes one class: give --loss bce for several labels, or --loss mse for regression"
            )
        labels = _convert(LABELS, labels, np.dtype(np.int64))
        _check_shape(LABELS, labels, shape[:-1])
        _check_classes(labels, shape[-1])
        if self._loss == "causal-lm":
            labels = np.roll(labels, -1, axis=-1)
            labels[..., -1:] = IGNORED_LABEL
        return labels


def _span_labels(arrays: Mapping[str, Array], shape: Shape) -> Array:
    """As in transformers, a position below 0 is 0, and one past the end is ignored."""
    rows, _, length = shape
    if not isinstance(length, int):
        raise InputError(f"--loss span cannot tell the length {length} from the inputs")
    columns = []
    for name in POSITIONS:
        positions = _convert(name, arrays[name], np.dtype(np.int64))
        columns.append(positions[:, 0] if positions.shape[1:] == (1,) else positions)
        _check_shape(name, columns[-1], (rows,))
    labels = np.stack(columns, axis=1)
    return np.where(labels < length, labels.clip(min=0), IGNORED_LABEL)


def _decoder_tokens(model: ir.Model) -> tuple[int, int] | None:
    match model.metadata_props.get(DECODER_TOKENS, "").split():
        case [start, padding] if start.isdecimal() and padding.isdecimal():
            return int(start), int(padding)
    return None


def _shifted_right(labels: Array, start: int, padding: int) -> Array:
    ids = np.roll(np.atleast_1d(_convert(LABELS, labels, np.dtype(np.int64))), 1, axis=-1)
    ids[..., :1] = start
    return np.where(ids == IGNORED_LABEL, padding, ids)


def rows_of(arrays: Mapping[str, Array]) -> int:
    return max(len(array) for array in arrays.values() if array.ndim)


def take(arrays: Mapping[str, Array], rows: slice | Array) -> dict[str, Array]:
    """Some rows of each array. A scalar belongs to all rows."""
    return {name: array[rows] if array.ndim else array for name, array in arrays.items()}


def require(names: Iterable[str], batch: Batch, where: str = "the batch") -> None:
    if missing := [name for name in names if name not in batch]:
        raise InputError(
            f"{where} lacks {_listed(missing)}: it has {_listed(list(batch)) or 'nothing'}"
        )


def fitted(value: ir.Value, item: Any) -> Array:
    """`item` with the type of the input `value`, if it has the sizes that this declares."""
    name = value.name or ""
    array = _convert(name, _array(f"{name!r} in the batch", item), _expected(value).dtype)
    if value.shape is not None:
        sizes = (size if isinstance(size, int) and size > 0 else str(size) for size in value.shape)
        _check_shape(name, array, tuple(sizes))
    return array


def is_read(value: ir.Value) -> bool:
    """Training sets the switch of a Dropout itself."""
    return any((user.op_type, position) != ("Dropout", 2) for user, position in value.uses())


def _looked_up(ids: ir.Value) -> Iterator[int]:
    """The lengths of the weights that `ids` index as they are."""
    for user, position in ids.uses():
        if user.op_type in ("Identity", "Reshape") and not position:
            yield from _looked_up(user.outputs[0])
        elif op_name(user) == "Gather" and (table := Op(user).input().const_value) and position:
            yield table.shape.numpy()[Op(user).axis()]


def _expected(value: ir.Value) -> _Expected:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype not in DTYPES:
        raise InputError(f"training takes only tensors of numbers, but {value.name!r} is none")
    return _Expected(DTYPES[value.type.dtype], shape_of(value))


def _array(what: str, item: Any) -> Array:
    try:
        array = np.asarray(item)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not an array, or its rows are ragged: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype not in DTYPES.values():
        raise InputError(f"{what} holds {array.dtype}: give numbers, in rows of one length")
    return array


def _convert(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        converted = np.asarray(array, dtype, "C")
    if dtype.kind in "biu" and array.dtype != dtype and not np.array_equal(converted, array):
        raise InputError(f"{name!r} must be {dtype}, but holds {array.dtype} values that are not")
    return converted


def _known(shape: Shape, sizes: Mapping[str, int]) -> Shape:
    return tuple(substitute(size, sizes) for size in shape)


def _check_shape(name: str, array: Array, shape: Sequence[object]) -> None:
    pairs = zip(shape, array.shape, strict=False)
    if len(shape) == array.ndim and not any(isinstance(s, int) and s != n for s, n in pairs):
        return
    fixed_rows = array.shape[1:] == shape[1:] and bool(shape)
    advice = ": export the model with a dynamic batch size" if fixed_rows else ""
    raise InputError(
        f"{name!r} has shape {list(array.shape)} in a batch, but must have {list(shape)}{advice}"
    )


def _check_token_labels(labels: Array, shape: Shape, has_head: bool) -> None:
    if labels.ndim < 2 or (isinstance(shape[1], int) and labels.shape[1] != shape[1]):
        raise InputError(
            f"{LABELS!r} has shape {list(labels.shape)} in a batch, but the model gives a vector "
            f"for each of a row's {shape[1]} tokens: to label whole rows, add --pooling mean or "
            f"--pooling first{'' if has_head else ', and --head N for N classes'}"
        )


def _check_classes(labels: Array, classes: object) -> None:
    wrong = (labels < 0) & (labels != IGNORED_LABEL)
    if isinstance(classes, int):
        wrong |= labels >= classes
    if wrong.any():
        raise InputError(
            f"{LABELS!r} holds {labels[wrong][0]}, which is out of range: the model has {classes} "
            f"classes, counted from 0, and {IGNORED_LABEL} is ignored"
        )


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
