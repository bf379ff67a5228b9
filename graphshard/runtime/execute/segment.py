"""Nodes as one onnxruntime session. Most programs are a single segment."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphshard.errors import AssumptionError, GraphshardError, InputError, RunError
from graphshard.format import ops
from graphshard.format.element_types import DTYPES, NUMPY_OWN
from graphshard.lowering.calls import DOMAIN, DRAW
from graphshard.lowering.dataflow import declarations, reads, writes
from graphshard.runtime.engine import KEEP_ON_HOST
from graphshard.runtime.execute.calls import Calls
from graphshard.runtime.native import lending
from graphshard.runtime.providers import HOST_DEVICE
from graphshard.runtime.rank import Rank
from graphshard.runtime.timeline import Label
from graphshard.runtime.values import Array, Value, borrow, capi, is_numeric, parse_type, to_host

# How the kernels of the Gather and Scatter families refuse an index.
_BAD_INDEX = re.compile(
    r"running (?P<op>\w*(?:Gather|Scatter|Embed)\w*) node\. Name:'(?P<node>[^\n]*?)' "
    r"Status Message: (?P<why>[^\n]*(?:out of (?:data bounds|range)|invalid ind)[^\n]*)",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(r"^(Error in execution: |\[ONNXRuntimeError\] : \d+ : \w+ : )")
_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(kind for kind in vars(capi).values() if type(kind) is type and issubclass(kind, Exception)),
)


class Scope:
    """What the segments of one graph share."""

    def __init__(
        self,
        rank: Rank,
        header: onnx.ModelProto,
        graph: onnx.GraphProto,
        calls: Calls,
        folder: Path | None = None,
    ) -> None:
        self.rank, self.header, self.calls, self.folder = rank, header, calls, folder
        self.infos = declarations(graph)
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse = {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        self.constants = {*self.initializers, *self.sparse} - {info.name for info in graph.input}

    def location(self, name: str) -> str | None:
        return ops.metadata(self.infos[name]).get(ops.LOCATION) if name in self.infos else None

    def on_device(self, name: str) -> bool:
        """Whether the value lives in an accelerator's memory on this rank."""
        return (
            self.rank.engine.accelerated
            and self.location(name) == ops.DEVICE
            and self.infos[name].type.tensor_type.elem_type in DTYPES
        )


@dataclass
class Buffers:
    """Arrays for some inputs and outputs, which stay bound from run to run. Two may be one."""

    arrays: Mapping[str, Array]
    # For each segment: its binding, and the inputs and outputs that each run binds anew.
    bindings: dict["Segment", tuple[Any, list[str], list[str]]] = field(default_factory=dict)


class Segment:
    def __init__(
        self,
        scope: Scope,
        nodes: Sequence[onnx.NodeProto],
        wanted: Container[str],
        *,
        on_host: bool = False,
    ) -> None:
        """The segment gives those of its results that are `wanted`."""
        inner = list(ops.walk(nodes))
        self._requirements = {
            node.name: sentence
            for node in inner
            if (sentence := ops.metadata(node).get(ops.REQUIRES))
        }
        self.reads = [name for name in reads(nodes) if name not in scope.constants]
        self.writes = [name for name in writes(nodes) if name in wanted] or writes(nodes)[-1:]
        self._calls, self._timeline, engine = scope.calls, scope.rank.timeline, scope.rank.engine
        self._last_label = _last_label(nodes)

        model = self._model(scope, nodes)
        self._accelerated, self._host_twin = engine.accelerated and not on_host, None
        if self._accelerated:
            _keep_host_nodes_on_host(scope, model.graph)
            if all(node.domain != DOMAIN or node.op_type == DRAW for node in inner):
                self._host_twin = cache(partial(_HostTwin, scope, nodes, self.writes))
        with lending(scope.calls.kernels):
            self.session = engine.open(model, scope.folder, on_host=on_host)
        for output in self.session.get_outputs():
            if output.name not in scope.infos:
                kind = parse_type(output.type)
                scope.infos[output.name] = onnx.helper.make_value_info(output.name, kind)
        self._devices = {
            name: engine.provider.device if scope.on_device(name) and not on_host else HOST_DEVICE
            for name in self.writes
        }
        self._run_options = engine.run_options
        kinds = (scope.infos[name].type.tensor_type for name in (*self.reads, *self.writes))
        self._takes_arrays = not engine.accelerated and all(k.elem_type in NUMPY_OWN for k in kinds)

    def run(self, values: dict[str, Value], buffers: Buffers | None = None) -> None:
        """An input that has a default may be missing from `values`."""
        try:
            if self._takes_arrays and not buffers:
                self._run_on_arrays(values)
            else:
                self._run_bound(values, buffers or Buffers({}))
        except _ERRORS as error:
            self._calls.reraise()
            failure = self._explain(str(error))
            twin = self._host_twin if isinstance(failure, RunError) else None
            if not (twin and twin().stands_in(self._feeds(values), values)):
                raise failure from None
        self._timeline.lap(self._last_label)

    def _feeds(self, values: dict[str, Value]) -> dict[str, Value]:
        return {name: values[name] for name in self.reads if name in values}

    def _run_on_arrays(self, values: dict[str, Value]) -> None:
        """As `_run_bound` and with no more copies, but one call into onnxruntime, not dozens."""
        results = self.session._sess.run(self.writes, self._feeds(values), self._run_options)
        values.update(zip(self.writes, results, strict=True))

    def _run_bound(self, values: dict[str, Value], buffers: Buffers) -> None:
        if self not in buffers.bindings:
            buffers.bindings[self] = self._bind(buffers.arrays)
        binding, inputs, outputs = buffers.bindings[self]
        for name in inputs:
            if isinstance(value := values.get(name), np.ndarray):
                binding.bind_ortvalue_input(name, borrow(value))
            elif value is not None:
                binding.bind_ortvalue_input(name, value)
        for name in outputs:
            binding.bind_output(name, self._devices[name])
        if self._accelerated:  # binding may have started copies, on another stream
            binding.synchronize_inputs()
        self.session._sess.run_with_iobinding(binding, self._run_options)
        results = binding.get_outputs()
        for index, name in enumerate(outputs):
            value = results[index]
            if not value.has_value():
                value = None
            elif self._devices[name] is HOST_DEVICE and is_numeric(value):
                value = to_host(value)
            values[name] = value
        if not buffers.arrays:  # a result keeps its binding alive, and would so keep all others
            binding.clear_binding_inputs()
            binding.clear_binding_outputs()

    def _bind(self, arrays: Mapping[str, Array]) -> tuple[Any, list[str], list[str]]:
        binding = capi.SessionIOBinding(self.session._sess)
        inputs, outputs = (
            [n for n in side if n not in arrays] for side in (self.reads, self.writes)
        )
        for name in outputs:  # results come in the order in which they were first bound
            binding.bind_output(name, self._devices[name])
        for name in arrays.keys() & self.reads:
            binding.bind_ortvalue_input(name, borrow(arrays[name]))
        for name in arrays.keys() & self.writes:
            binding.bind_ortvalue_output(name, borrow(arrays[name]))
        return binding, inputs, outputs

    def _model(self, scope: Scope, nodes: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
        model, used = ops.copy(scope.header), reads(nodes)
        graph, infos = model.graph, scope.infos
        graph.node.extend(nodes)
        graph.initializer.extend(scope.initializers[n] for n in used if n in scope.initializers)
        graph.sparse_initializer.extend(scope.sparse[n] for n in used if n in scope.sparse)
        graph.input.extend(infos[name] for name in self.reads)
        # As an output, a check that nothing reads is safe from onnxruntime's optimizer.
        checks = writes(node for node in nodes if node.name in self._requirements)
        outputs = dict.fromkeys([*self.writes, *checks])
        graph.output.extend(infos.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)
        graph.value_info.extend(infos[n] for n in writes(nodes) if n in infos and n not in outputs)
        return model

    def _explain(self, message: str) -> GraphshardError:
        for name, sentence in self._requirements.items():
            if f"Name:'{name}' Status" in message:
                return unmet(sentence)
        if found := _BAD_INDEX.search(message):
            return InputError(
                f"an index is out of range at {found['op']} node {found['node']!r}: {found['why']}"
            )
        return RunError(_PREAMBLE.sub("", message).strip())


class _HostTwin:
    """An accelerator's segment on the CPU. Some kernels refuse an empty shard, each in its own
    words, and the CPU has little to do for one."""

    def __init__(self, scope: Scope, nodes: Sequence[onnx.NodeProto], results: list[str]) -> None:
        shards = filter(scope.on_device, [*reads(nodes), *writes(nodes)])
        counting = [onnx.helper.make_node("Size", [n], [f"{n}/elements"]) for n in shards]
        self._results, self._counts = results, writes(counting)
        self._segment = Segment(scope, [*nodes, *counting], {*results, *self._counts}, on_host=True)

    def stands_in(self, feeds: Mapping[str, Value], values: dict[str, Value]) -> bool:
        """Puts the results in `values`, if a shard was empty. Any other failure stays one."""
        own = {name: to_host(v) if is_numeric(v) else v for name, v in feeds.items()}
        self._segment.run(own)
        if all(own[name] for name in self._counts):
            return False
        values.update((name, own[name]) for name in self._results)
        return True


def unmet(requirement: str) -> InputError:
    return AssumptionError(f"the inputs do not fit the model, which requires that {requirement}")


def _last_label(nodes: Sequence[onnx.NodeProto]) -> Label | None:
    """That of the nodes after the last collective."""
    counts = Counter[str]()
    for node in nodes:
        if node.domain == DOMAIN and node.op_type != DRAW:
            counts.clear()
        else:
            counts[node.op_type] += 1
    return Label.of_segment(counts, writes(nodes)[-1])


def _keep_host_nodes_on_host(scope: Scope, graph: onnx.GraphProto) -> None:
    for node in ops.walk(graph.node):
        placed = all(scope.location(name) == ops.HOST for name in writes([node]))
        # An accelerator's Shape kernel reads no data, and writes to host memory.
        measures = node.op_type in ("Shape", "Size") and scope.on_device(node.input[0])
        # An accelerator's Gather does not fail out of range.
        if (placed and not measures) or ops.REQUIRES in ops.metadata(node):
            node.metadata_props.add(**KEEP_ON_HOST)
