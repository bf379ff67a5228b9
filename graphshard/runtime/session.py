"""Running a sharded model from Python."""

from __future__ import annotations

import itertools
import operator
import os
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from graphshard.errors import InputError
from graphshard.format.files import PathLike, check_output
from graphshard.format.sharded import ShardedModel
from graphshard.runtime.arrays import check_room, read_arrays, write_arrays
from graphshard.runtime.engine import SessionSettings
from graphshard.runtime.execute.inference import Inference, RunRequest, identify
from graphshard.runtime.launch.launcher import find_launcher, is_writer
from graphshard.runtime.options import Libraries, Options
from graphshard.runtime.rpc.ranks import Ranks, checking, open_ranks
from graphshard.runtime.signature import Argument, ModelSignature
from graphshard.runtime.timeline import write_trace
from graphshard.runtime.values import Array

_SAMPLED_ELEMENTS = 1 << 14


class Handle:
    """An output that stayed on the ranks. Give it to a later `run`; dropping it frees it."""

    def __init__(
        self, holding: _Holding, number: int, output: Argument, shape: Sequence[int] | None
    ):
        self.name = output.name
        self.type = output.type
        self.shape = None if shape is None else tuple(shape)
        self._holding = holding
        self._number = number

    def __del__(self) -> None:
        self._holding.session._dropped.append(self._number)

    def numpy(self) -> Any:
        """The whole value, fetched from the ranks."""
        with self._fetching() as ranks:
            return ranks.call(Inference.fetch, self._number)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def take(self, index: int, axis: int) -> Any:
        """`self.numpy().take(index, axis)`, for which only that part travels."""
        shape, index, axis = self.shape or (), operator.index(index), operator.index(axis)
        if not (-len(shape) <= axis < len(shape) and -shape[axis] <= index < shape[axis]):
            raise InputError(f"{self} has no index {index} along axis {axis}")
        with self._fetching() as ranks:
            return ranks.call(Inference.take, self._number, index, axis % len(shape))

    @contextmanager
    def _fetching(self) -> Iterator[Ranks[Inference]]:
        session = self._holding.session
        with session._running:
            with checking(session._options.transport):
                session._check_handle(self)
            yield self._holding.ranks

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Handle({self.name!r}, {self.type}, shape={self.shape})"


class _Holding:
    """Shared by all live handles on the same ranks. Once they are gone, a message frees them."""

    def __init__(self, session: ShardedSession, ranks: Ranks[Inference]) -> None:
        self.session = session
        self.ranks = ranks
        weakref.finalize(self, session._free_dropped).atexit = False


class ShardedSession:
    """Runs a sharded model on ranks that it starts or joins. `Session` is its public form."""

    def __init__(
        self,
        path: PathLike,
        *,
        threads: int | None = None,
        provider: str | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        hostfile: PathLike | None = None,
        custom_ops: Libraries | None = None,
        session_settings: SessionSettings | None = None,
    ) -> None:
        with checking(transport, provider):
            self._options = Options.checked(
                threads=threads,
                provider=provider,
                transport=transport,
                timeout=timeout,
                hostfile=hostfile,
                custom_ops=custom_ops,
                session_settings=session_settings,
            )
            model = ShardedModel.load(path)
        self.path, self._mesh, self._identity = model.path, model.manifest.mesh, identify(model)
        self._signature, self._files = ModelSignature(model), model.files
        self._joined = find_launcher() is not None
        self._running = threading.Lock()
        self._numbers = itertools.count()
        self._dropped = deque[int]()
        self._holdings = weakref.WeakValueDictionary[int, _Holding]()
        self._closed = False
        self._process = os.getpid()
        self._ranks = self._open()

    def get_inputs(self) -> list[Argument]:
        return list(self._signature.inputs)

    def get_outputs(self) -> list[Argument]:
        return list(self._signature.outputs.values())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        keep: Iterable[str] = (),
        profile: PathLike | None = None,
    ) -> list[Any]:
        """The named outputs, or all. Those that `keep` matches stay on the ranks, as Handles.

        `profile` is a file for a Chrome trace of this run.
        """
        signature = self._signature
        with self._running:
            with checking(self._options.transport):
                self._check_open()
                names, to_keep = signature.select(output_names), signature.match(keep)
                given, handles, sizes = _check_feed(signature, input_feed, self._check_handle)
                if profile is not None and is_writer():
                    check_output(profile, *self._files)
            if self._ranks.closed:  # a rank has died, or the last run was interrupted
                self._ranks = self._open()
            taken = {name: handle._number for name, handle in handles.items()}
            kept = {name: next(self._numbers) for name in names if name in to_keep}
            request = RunRequest(given, taken, sizes, names, kept, self._take_dropped())
            fingerprint = self._fingerprint(given, [names, taken, kept]) if self._joined else ""
            method = Inference.run if profile is None else Inference.run_recorded
            answers = self._ranks.call(method, request, fingerprint=fingerprint)
            results = dict(zip(names, answers, strict=True))
            for name, number in kept.items():
                results[name] = Handle(self._hold(), number, signature.outputs[name], results[name])
            if profile is not None:
                timelines = self._ranks.call(Inference.timelines)
                if is_writer():
                    write_trace(profile, self._mesh, timelines)
        return [results[name] for name in names]

    def holds(self, handle: Handle) -> bool:
        return handle._holding.session is self

    def shrink_arenas(self, kinds: Sequence[str]) -> None:
        """Have the ranks give back the free memory of these kinds of device."""
        with self._running:
            self._ranks.call(Inference.shrink_arenas, kinds)

    def ping(self) -> None:
        """Raises if a rank has died. The next call starts the ranks again."""
        with self._running:
            self._check_open()
            if self._ranks.closed:
                self._ranks = self._open()
            self._ranks.call(Inference.drop, self._take_dropped())

    def close(self) -> None:
        """End the ranks that this Session started, and free the model."""
        self._closed = True
        self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _extend(self, name: str, message: object, fingerprint: str) -> Any:
        """`Inference.extend` on every rank."""
        with self._running:
            with checking(self._options.transport):
                self._check_open()
            if self._ranks.closed:
                self._ranks = self._open()
            return self._ranks.call(Inference.extend, name, message, fingerprint=fingerprint)

    def _open(self) -> Ranks[Inference]:
        return open_ranks(
            Inference,
            self.path,
            self._identity,
            mesh=self._mesh,
            options=self._options,
            fingerprint=self._identity,
        )

    def _hold(self) -> _Holding:
        holding = self._holdings.get(id(self._ranks)) or _Holding(self, self._ranks)
        self._holdings[id(self._ranks)] = holding
        return holding

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this Session is closed: open another")
        if os.getpid() != self._process:
            raise InputError("a Session cannot be used after a fork: open one in this process")

    def _check_handle(self, handle: Handle) -> None:
        self._check_open()
        if not self.holds(handle):
            raise InputError(f"{handle} is another Session's: give its .numpy() instead")
        if handle._holding.ranks.closed:
            raise InputError(f"{handle} was lost when its ranks ended: compute it again")

    def _take_dropped(self) -> list[int]:
        return [self._dropped.popleft() for _ in range(len(self._dropped))]

    def _free_dropped(self) -> None:
        # The collector may call this at any moment. During a run, the next one does the freeing.
        if self._running.acquire(blocking=False):
            try:
                self._ranks.tell(Inference.drop, self._take_dropped())
            finally:
                self._running.release()

    def _fingerprint(self, given: Mapping[str, Any], rest: object) -> str:
        """Tells apart the calls of ranks that were fed different batches."""
        arrays = sorted((name, v) for name, v in given.items() if isinstance(v, np.ndarray))
        checksum = zlib.crc32(ascii((self._identity, rest)).encode())
        for _, array in arrays:
            if array.dtype != object:
                sample = array.ravel()[:: array.size // _SAMPLED_ELEMENTS | 1]
                checksum = zlib.crc32(sample.tobytes(), checksum)
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays)
        return f"{shapes} (checksum {checksum:08x})"


def run(
    model: PathLike,
    inputs: Mapping[str, Any] | PathLike,
    outputs: PathLike | None = None,
    *,
    adapter: PathLike | None = None,
    profile: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Run a sharded model once, with the options of Session. Returns its outputs by name.

    `inputs` may be, and `outputs` is, an array file. `adapter` is one with more inputs, such as an
    .onnx_adapter. `profile` is a file for a Chrome trace. Only rank 0 writes.
    """
    with checking(options.get("transport"), options.get("provider")):
        sharded = ShardedModel.load(model)
        signature = ModelSignature(sharded)
        names = [each.name for each in signature.inputs]
        feed = inputs if isinstance(inputs, Mapping) else read_arrays(inputs, names)
        feed = {**feed, **read_arrays(adapter)} if adapter is not None else feed
        if outputs is not None:
            check_room(outputs, signature.outputs)
        _check_feed(signature, feed)  # before the ranks take their time to load
        taken: list[PathLike] = [*sharded.files, *([] if isinstance(inputs, Mapping) else [inputs])]
        taken += filter(None, [adapter])
        for path in outputs, profile:
            if path is not None and is_writer():
                check_output(path, *taken)
                taken.append(path)
    with ShardedSession(model, **options) as session:
        arrays = session.run(None, feed, profile=profile)
    results = dict(zip(signature.outputs, arrays, strict=True))
    if outputs is not None and is_writer():
        write_arrays(Path(outputs), results)
    return results


def _check_feed(
    signature: ModelSignature,
    feed: Mapping[str, Any],
    check_handle: Callable[[Handle], None] = lambda handle: None,
) -> tuple[dict[str, Array], dict[str, Handle], dict[str, int]]:
    """The arrays, the handles, and the sizes that they give the model's symbols."""
    if not isinstance(feed, Mapping):
        raise InputError(f"give the inputs as a dict by name, not as a {type(feed).__name__}")
    signature.check_names(feed)
    handles = {name: item for name, item in sorted(feed.items()) if isinstance(item, Handle)}
    given = signature.convert({name: feed[name] for name in feed if name not in handles})
    given = {name: item for name, item in given.items() if name not in handles}
    shapes = {name: item.shape for name, item in given.items() if isinstance(item, np.ndarray)}
    for name, handle in handles.items():
        check_handle(handle)
        signature.check_type(name, handle.type)
        if handle.shape is not None:
            shapes[name] = handle.shape
    return given, handles, signature.check_shapes(shapes)
