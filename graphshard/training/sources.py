"""A run's `data` and `eval_data`. Arrays are read at once, and text when the loss is known."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import Batch, Batches, take
from graphshard.training.data.stream import Content, Source, read_source
from graphshard.training.loop_settings import LoopSettings
from graphshard.training.preparation import Preparation
from graphshard.training.text.records import text_file


class Sources:
    def __init__(
        self,
        model: PathLike,
        sources: list[Source],
        settings: LoopSettings,
        options: Mapping[str, Any],
        *,
        resumes: bool,
    ) -> None:
        """The first of the `sources` is trained on. `options` are those of Trainer."""
        self._sources, self._settings = sources, settings
        self._files = [text_file(each) for each in sources]
        self._arrays = {at: read_source(s) for at, s in enumerate(sources) if not self._files[at]}
        #: Those that have been read so far.
        self.tokenizer_files: set[Path] = set()
        if any(self._files):
            from graphshard.training.text.reader import TextReader  # needs an extra

            self._reader = TextReader(model, settings, options.get("progress"))
            self.tokenizer_files = self._reader.tokenizer_files
        elif (settings.tokenizer or settings.max_length) and not resumes:
            flag = "--tokenizer" if settings.tokenizer else "--max-length"
            raise InputError(f"{flag} is for data in a .jsonl or .parquet file: leave it out")
        #: Those that were given, and those that follow from the data.
        self.options = options = dict(options)
        if self._files[0]:
            options.setdefault("typical_batch", self._longest_batch)
            if not resumes and all(options.get(key) is None for key in ("loss", "head", "pooling")):
                options["loss"] = self._reader.default_loss()
        elif isinstance(table := self._arrays[0], Mapping):
            arrays = {name: a for name, a in table.items() if getattr(a, "ndim", 0)}
            options.setdefault("typical_batch", take(arrays, slice(settings.batch_size)))

    def contents(self, prepared: Preparation) -> list[tuple[Source, Content]]:
        contents = [
            self._reader.rows(file, prepared.task, prepared.batches) if file else self._arrays[at]
            for at, file in enumerate(self._files)
        ]
        if any(self._files):
            prepared.warnings += self._reader.warnings
        return list(zip(self._sources, contents, strict=True))

    def _longest_batch(self, task: Task) -> Batch:
        assert self._files[0]
        rows = self._reader.rows(self._files[0], task, Batches(task))
        return rows.take([rows.longest] * min(self._settings.batch_size, len(rows)))
