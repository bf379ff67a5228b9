"""`Session`: the interface of `onnxruntime.InferenceSession`, on a model that is sharded."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from traceback import print_exception
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from graphshard.dropin import ort_options, probes
from graphshard.dropin.binding import Binder
from graphshard.dropin.ort_options import Providers
from graphshard.dropin.ort_values import unwrap, wrap
from graphshard.dropin.rewrite_cache import as_file, cached_rewrite, forget
from graphshard.errors import AssumptionError, GraphshardError, InputError
from graphshard.format import ops
from graphshard.format.files import PathLike, read_model
from graphshard.format.sharded import ShardedModel
from graphshard.input_sizes import Inputs
from graphshard.runtime.options import Libraries
from graphshard.runtime.providers import PROVIDERS, Provider
from graphshard.runtime.rpc.ranks import checking
from graphshard.runtime.session import Handle, ShardedSession
from graphshard.runtime.signature import Argument
from graphshard.sharding import Mesh

_NO_VERSION = 2**63 - 1  # what onnxruntime reports


@dataclass(frozen=True)
class ModelMetadata:
    """The original model's, with the fields of onnxruntime's."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "ModelMetadata":
        return cls(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {k: text for k, text in ops.metadata(model).items() if k.split(".")[0] != ops.MANIFEST},
        )


class Session(ShardedSession):
    """Stands where `onnxruntime.InferenceSession` stood, and runs the model on many ranks.

    It starts its own ranks. Under a launcher it joins those, and every rank makes the same calls.
    """

    def __init__(
        self,
        path: PathLike | bytes | None = None,
        sess_options: ort.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        mesh: str | Mapping[str, int] | None = None,
        shard: Mapping[str, str] | Iterable[str] | None = None,
        plan: PathLike | None = None,
        ranks: int | None = None,
        memory: int | str | None = None,
        objective: str | None = None,
        cluster: PathLike | None = None,
        strict: bool = False,
        cp_attention: str | None = None,
        rules: PathLike | None = None,
        dims: Mapping[str, int] | None = None,
        inputs: Inputs | None = None,
        threads: int | None = None,
        provider: str | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        hostfile: PathLike | None = None,
        custom_ops: Libraries | None = None,
        path_or_bytes: PathLike | bytes | None = None,
        disabled_optimizers: Collection[str] | None = None,
        enable_fallback: bool = False,
    ) -> None:
        """`path` is a sharded model, or one to shard by `mesh` and the other keywords of `rewrite`.

        `threads` is per rank. `timeout` is the seconds that a rank waits for the others.
        `custom_ops` are libraries for the ranks to load. The rest is InferenceSession's.
        """
        request = {
            "mesh": mesh,
            "shard": list(shard) if isinstance(shard, Iterator) else shard,
            "plan": plan,
            "ranks": ranks,
            "memory": memory,
            "objective": objective,
            "cluster": cluster,
            "strict": strict or None,
            "cp_attention": cp_attention,
            "rules": rules,
            "dims": dims,
            "inputs": inputs,
        }
        self._request: dict[str, Any] = {
            key: value for key, value in request.items() if value is not None
        }
        self._sess_options = ort.SessionOptions() if sess_options is None else sess_options
        with checking(transport, provider):
            provider = ort_options.choose_provider(providers, provider_options, provider)
        with checking(transport, provider):
            settings = ort_options.session_settings(self._sess_options, disabled_optimizers)
            if enable_fallback:
                raise ort_options.refusal("enable_fallback", "the ranks keep their provider")
            source: Any = path_or_bytes if path is None else path
            source = as_file(source) if isinstance(source, bytes) else source
            shapes = self._read(source, probe=sess_options is not None)
            self._source = Path(source).absolute()
            sharded = cached_rewrite(source, **self._request) if self._request else source
        self._model_path = str(source)  # clients look for the model's other files beside it
        self._keywords: dict[str, Any] = {
            "threads": self._sess_options.intra_op_num_threads or None
            if threads is None
            else threads,
            "provider": provider,
            "transport": transport,
            "timeout": timeout,
            "hostfile": hostfile,
            "custom_ops": custom_ops,
            "session_settings": settings,
        }
        self._variant: ShardedSession | None = None
        self._varying = threading.Lock()
        self._background = ThreadPoolExecutor(1, "graphshard run_async")
        super().__init__(sharded, **self._keywords)
        self._inputs = [replace(a, shape=shapes.get(a.name, a.shape)) for a in super().get_inputs()]

    def get_inputs(self) -> list[Argument]:
        return list(self._inputs)

    def get_overridable_initializers(self) -> list[Argument]:
        """The inputs that have defaults."""
        return list(self._signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> ort.SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([PROVIDERS[self._options.provider].ort_name, Provider.ort_name]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        chosen = ort_options.choose_provider(providers, provider_options, None) or Provider.name
        if chosen != self._options.provider:
            raise ort_options.refusal(f"set_providers to {chosen}", "open another Session")

    def disable_fallback(self) -> None:
        """The ranks never change their provider."""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None = None,
        *,
        keep: Iterable[str] = (),
        profile: PathLike | None = None,
    ) -> list[Any]:
        """The named outputs, or all. Those that `keep` matches stay on the ranks, as Handles.

        `profile` is a file for a Chrome trace of this run.
        """
        feed, arenas = input_feed, []
        keep = [keep] if isinstance(keep, str) else list(keep)
        if isinstance(feed, Mapping):
            feed = {name: unwrap(item) for name, item in feed.items()}
            if run_options is not None:
                with checking(self._options.transport):
                    ort_options.check_run_options(run_options)
                    feed = {**feed, **self._adapters.read(run_options)}
                    arenas = ort_options.arenas_to_shrink(run_options)

        def run_on(session: ShardedSession) -> list[Any]:
            own = self._moved_to(session, feed) if self._variant or session is not self else feed
            results = ShardedSession.run(session, output_names, own, keep=keep, profile=profile)
            if arenas:
                session.shrink_arenas(arenas)
            return results

        try:
            return run_on(self)
        except AssumptionError as unmet:
            if not self._request:
                raise
            with self._varying:
                return self._run_variant(run_on, feed, unmet)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, ort.OrtValue],
        run_options: ort.RunOptions | None = None,
    ) -> list[ort.OrtValue]:
        results = self.run(output_names, input_dict_ort_values, run_options)
        outputs = (self._signature.outputs[name] for name in self._signature.select(output_names))
        return list(map(wrap, results, outputs))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: ort.RunOptions | None = None,
    ) -> None:
        """Runs take turns on a thread, which calls `callback(results, user_data, error)`."""
        self._check_open()
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            try:
                callback(results, user_data, message)
            except Exception as error:  # nobody waits to be told
                print_exception(error)

        self._background.submit(work)

    def io_binding(self) -> ort.IOBinding:
        return ort.IOBinding(self)

    def run_with_iobinding(
        self, iobinding: ort.IOBinding, run_options: ort.RunOptions | None = None
    ) -> None:
        self._binder.run(iobinding, lambda names, feed: self.run(names, feed, run_options))

    def close(self) -> None:
        super().close()
        self._background.shutdown(wait=False)
        if self._variant:
            self._variant.close()

    @property
    def _sess(self) -> Any:
        """What an IOBinding asks its session for."""
        return self._binder.stand_in

    @cached_property
    def _binder(self) -> Binder:
        return Binder(self._signature)

    @cached_property
    def _adapters(self) -> probes.AdapterReader:
        arguments = (*self._signature.inputs, *self._signature.overridable)
        return probes.AdapterReader({each.name: each.type for each in arguments})

    def _read(self, source: PathLike, *, probe: bool) -> dict[str, list[Any]]:
        """Check the request against the model. Returns the input shapes that the options fix."""
        model = read_model(source)
        self._metadata, graph = ModelMetadata.of(model), model.graph
        weights = [tensor.name for tensor in graph.initializer]
        if ops.MANIFEST in ops.metadata(model):
            manifest = ShardedModel.load(source).manifest
            weights += [weight.name for weight in manifest.weights]
            if "mesh" in self._request and Mesh(self._request["mesh"]) == manifest.mesh:
                del self._request["mesh"]
            for key in self._request:
                raise InputError(f"{source} is already sharded, over {manifest.mesh}: drop {key}=")
        elif not self._request:
            raise InputError(
                f"{source} is not a sharded model: give a mesh, as in mesh='tp=2', or make one "
                "with `graphshard rewrite`"
            )
        if not probe:
            return {}
        probes.check_initializers(self._sess_options, weights)
        return probes.overridden_shapes(self._sess_options, graph.input)

    def _run_variant(
        self,
        run_on: Callable[[ShardedSession], list[Any]],
        feed: Mapping[str, Any],
        unmet: InputError,
    ) -> list[Any]:
        """Run on a second rewrite, which assumes nothing that `feed` belies."""
        if self._variant:
            with suppress(AssumptionError):
                return run_on(self._variant)
        tensors = filter(self._signature.is_tensor, feed)
        examples = {name: np.broadcast_to(0, np.shape(feed[name])) for name in tensors}
        request = {key: value for key, value in self._request.items() if key != "dims"}
        with checking(self._options.transport):
            if cached_rewrite(self._source, **self._request) != self.path:
                raise InputError(f"{unmet}. {self._source} or its plan has changed since it opened")
            path = cached_rewrite(self._source, **request | {"inputs": examples})
        variant = ShardedSession(path, **self._keywords)
        try:
            results = run_on(variant)
        except GraphshardError as error:  # the inputs are wrong for the original too
            variant.close()
            if path != self.path:
                forget(path)
            raise unmet from error
        self._variant = variant  # the last one lives on for as long as its handles
        return results

    @staticmethod
    def _moved_to(session: ShardedSession, feed: Mapping[str, Any]) -> dict[str, Any]:
        """`feed`, with the values of those handles that are on other ranks."""
        foreign = (n for n, v in feed.items() if isinstance(v, Handle) and not session.holds(v))
        return {**feed, **{name: feed[name].numpy() for name in foreign}}
