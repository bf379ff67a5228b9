"""A run's files of text, read once and checked in full before the first step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from graphshard.api.rewrite import Progress
from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.graph import recorded_task
from graphshard.graph.load import load_model
from graphshard.passes.training.add_loss import IGNORED_LABEL
from graphshard.tokenizing.tokenizer import ModelTokenizer
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import LABELS, Batches
from graphshard.training.data.token_rows import MASK, TokenRow, TokenRows
from graphshard.training.loop_settings import LoopSettings
from graphshard.training.settings import CONTRASTIVE
from graphshard.training.text.encoding import LengthLimit, Objective, Passage, RowEncoder
from graphshard.training.text.fields import has_label, is_field, read_label, read_row
from graphshard.training.text.model_inputs import collator_for, is_decoder, most_tokens
from graphshard.training.text.records import Record, RecordFile

_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 1 << 18  # to tokenize at once
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_NAMED = 5  # of the rows that a warning is about


class TextReader:
    def __init__(self, model: PathLike, settings: LoopSettings, progress: Progress | None) -> None:
        self._model, self._settings, self._progress = model, settings, progress
        folder = Path(model).absolute().parent
        if settings.tokenizer is None and not (folder / "tokenizer.json").exists():
            raise InputError(
                f"text needs a tokenizer, and there is no tokenizer.json beside {model}: "
                "give --tokenizer, a folder or a name on the Hugging Face Hub"
            )
        self._tokenizer = ModelTokenizer(settings.tokenizer or folder)
        self.tokenizer_files = self._tokenizer.files.read
        self._read: dict[Path, TokenRows] = {}
        self.warnings: list[str] = []

    def default_loss(self) -> str | None:
        """None leaves the choice to the model's task."""
        model, _ = load_model(self._model)
        has_task = recorded_task.TASK in model.metadata_props
        return "causal-lm" if not has_task and is_decoder(model, self._tokenizer) else None

    def rows(self, path: Path, task: Task, batches: Batches) -> TokenRows:
        if path not in self._read:
            reading = _Reading(path, task, batches, self._tokenizer, self._settings)
            for count in reading.run():
                if self._progress:
                    self._progress(f"reading {path.name}", count, 0)
            self._read[path] = reading.rows
            self.warnings += reading.warnings()
        return self._read[path]


class _Parsed(NamedTuple):
    number: int
    passages: list[Passage]
    label: float | list[float] | None


@dataclass
class _Tally:
    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, number: int) -> None:
        self.count += 1
        self.first += [number][: _NAMED - len(self.first)]

    def told(self, unit: str) -> str:
        more = f" and {self.count - _NAMED:,} more" * (self.count > _NAMED)
        return f"{unit}{'s' * (self.count > 1)} {', '.join(map(str, self.first))}{more}"


class _Reading:
    """Of one file."""

    def __init__(
        self,
        path: Path,
        task: Task,
        batches: Batches,
        tokenizer: ModelTokenizer,
        settings: LoopSettings,
    ) -> None:
        self._file, self._batches, self._settings = RecordFile(path, is_field), batches, settings
        self._loss, self._objective = task.loss, _objective(task.loss, batches.names)
        grouped = self._objective is Objective.CONTRAST
        self._collate = collator_for(task.model, batches.names, tokenizer, grouped=grouped)
        # The files may understate what a model takes, so --max-length outranks them.
        stated = None if settings.max_length else tokenizer.context_length
        most = min(filter(None, [stated, most_tokens(task, self._collate)]), default=None)
        limit = LengthLimit(settings.max_length, most)
        self._encoder = RowEncoder(tokenizer, self._objective, limit)
        self._classes = tokenizer.files.json("config.json").get("label2id") or {}
        self._cut, self._empty, self._labelled, self._odd = (_Tally() for _ in range(4))
        self._first: TokenRow | None = None
        self._is_ragged = False
        self.rows = TokenRows(self._collate)

    def run(self) -> Iterator[int]:
        """Yields the number of rows so far."""
        for chunk in self._chunks():
            found = iter(self._encoder.tokenize([p for each in chunk for p in each.passages]))
            rows = {}
            for number, passages, label in chunk:
                with self._naming(number):
                    row, is_cut = self._encoder.encode(passages, [next(found) for _ in passages])
                row.label = label
                if is_cut:
                    self._cut.add(number)
                if self._teaches(row):
                    rows[number] = row
                else:
                    self._empty.add(number)
            self._check(list(rows.items()))
            self.rows.extend(rows.values())
            yield len(self.rows)
        if not self.rows:
            cause = "; ".join(self.warnings()) or f"{self._file.path} has no rows"
            raise InputError(f"there is nothing to train on: {cause}")

    def warnings(self) -> list[str]:
        path, limit = self._file.path, self._settings.max_length
        said = {
            f"cut to --max-length {limit}": self._cut,
            "left out, with nothing to learn": self._empty,
            f"with labels that {self._loss} does not read": self._labelled,
            "with a role that is not system, user, assistant or tool": self._odd,
        }
        found = [
            f"{path}: {tally.count:,} row{'s' * (tally.count > 1)} {what}: "
            f"{tally.told(self._file.unit)}"
            for what, tally in said.items()
            if tally.count
        ]
        sees_padding = MASK not in self._collate.inputs and self._loss != "causal-lm"
        if sees_padding and self._is_ragged and self._settings.batch_size > 1:
            found.append(f"the model has no {MASK}, so it reads the padding of {path} as text")
        return found

    def _chunks(self) -> Iterator[list[_Parsed]]:
        chunk, size = list[_Parsed](), 0
        try:
            for number, record in self._file:
                with self._naming(number):
                    row = read_row(record, self._file.others)
                    passages = self._encoder.passages(row)
                    chunk.append(_Parsed(number, passages, self._label(number, record)))
                if any(message["role"] not in _ROLES for message in row.messages):
                    self._odd.add(number)
                size += sum(len(text) for passage in passages for text in passage.texts)
                if size >= _CHUNK_CHARACTERS or len(chunk) == _CHUNK_ROWS:
                    yield chunk
                    chunk, size = [], 0
        except InputError:
            yield chunk  # an earlier row may be bad too
            raise
        yield chunk

    def _label(self, number: int, record: Record) -> float | list[float] | None:
        if self._objective is Objective.WHOLE_TEXT and LABELS in self._batches.names:
            if not has_label(record):
                raise InputError(
                    f"it has no 'label', which the loss {self._loss} needs: without labels, give "
                    "--loss causal-lm for a decoder, or --loss contrastive for pairs"
                )
            label = read_label(record, self._classes)
            if self._loss == "cross-entropy" and isinstance(label, float) and label % 1:
                raise InputError(f"its label {label} is no class: give --loss mse for regression")
            return label
        if has_label(record) and self._objective is Objective.CONTRAST:
            if read_label(record, {}) != 1:
                raise InputError(
                    "--loss contrastive takes each pair as a match: its label is not 1"
                )
        elif has_label(record):
            self._labelled.add(number)
        return None

    def _teaches(self, row: TokenRow) -> bool:
        if self._objective is Objective.NEXT_TOKEN:
            return any(target != IGNORED_LABEL for target in (row.targets or [])[1:])
        return self._loss != "cross-entropy" or row.label != IGNORED_LABEL

    def _check(self, rows: Sequence[tuple[int, TokenRow]]) -> None:
        """As a step would. A model with a fixed batch size takes nothing but whole batches."""
        for number, row in rows:
            self._first = first = self._first or row
            self._is_ragged |= row.length != first.length
            if len(row.ids) != len(first.ids):
                cause = f"it has {len(row.ids)} texts, and the first row has {len(first.ids)}"
                raise self._file.error(number, f"{cause}: give all as many negatives")
        size = self._settings.batch_size
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            try:
                self._try([row for _, row in part])
            except InputError:
                for number, row in part:
                    with self._naming(number):
                        self._try([row])
                raise

    def _try(self, rows: list[TokenRow]) -> None:
        filling = rows[-1:] * (self._settings.batch_size - len(rows))
        self._batches.parts(self._collate(rows + filling))

    @contextmanager
    def _naming(self, number: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self._file.error(number, error) from None


def _objective(loss: str, names: Sequence[str]) -> Objective:
    if loss == "span":
        raise InputError("--loss span needs the positions of tokens: give arrays, as in an .npz")
    if loss == CONTRASTIVE:
        return Objective.CONTRAST
    if recorded_task.DECODER_INPUT in names:
        return Objective.TARGET_TEXT
    return Objective.NEXT_TOKEN if loss == "causal-lm" else Objective.WHOLE_TEXT
