"""A run of ordinary nodes as one onnxruntime session."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx

from graphshard.errors import GraphshardError, InputError, RunError
from graphshard.format import ops
from graphshard.runtime.execute.cpu_kernels import quicken_softmax_guards
from graphshard.runtime.execute.engine import KEEP_ON_HOST
from graphshard.runtime.execute.scope import Scope, reads, writes
from graphshard.runtime.providers import HOST_DEVICE
from graphshard.runtime.timeline import Label
from graphshard.runtime.values import (
    NUMPY_OWN,
    Array,
    Value,
    borrow,
    capi,
    is_numeric,
    parse_type,
    to_host,
)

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


class Destination(NamedTuple):
    """Stands among a run's values for a result that is to be written into `array`."""

    array: Array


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
        self._requirements = {
            node.name: sentence
            for node in ops.walk(nodes)
            if (sentence := ops.metadata(node).get(ops.REQUIRES))
        }
        checks = set(writes(node for node in nodes if node.name in self._requirements))
        self.required = bool(self._requirements)
        self.reads = [name for name in reads(nodes) if not scope.is_built_in(name)]
        self.writes = [name for name in writes(nodes) if name in wanted or name in checks]
        self.writes = self.writes or writes(nodes)[-1:]
        counts = Counter(node.op_type for node in nodes).most_common()
        span = {"first node": nodes[0].name, "last node": nodes[-1].name, "ops": dict(counts)}
        self.label = Label("segment", f"segment to {writes(nodes)[-1]}", span)

        engine = scope.rank.engine
        model = self._model(scope, nodes)
        self._accelerated = engine.accelerated and not on_host
        if self._accelerated:
            self._provider = engine.provider
            self._host_twin = cache(partial(Segment, scope, nodes, wanted, on_host=True))
            _keep_host_nodes_on_host(scope, model.graph)
        else:
            quicken_softmax_guards(model.graph)
        self.session = engine.open(model, scope.folder, on_host=on_host)
        for output in self.session.get_outputs():
            if output.name not in scope.infos:
                kind = parse_type(output.type)
                scope.infos[output.name] = onnx.helper.make_value_info(output.name, kind)
        self._devices = [
            engine.provider.device if scope.on_device(name) and not on_host else HOST_DEVICE
            for name in self.writes
        ]
        self._run_options = engine.run_options
        self._binding = capi.SessionIOBinding(self.session._sess)
        kinds = (scope.infos[name].type.tensor_type for name in (*self.reads, *self.writes))
        self._takes_arrays = not engine.accelerated and all(k.elem_type in NUMPY_OWN for k in kinds)

    def run(self, values: dict[str, Value]) -> None:
        try:
            if self._takes_arrays and values.keys().isdisjoint(self.writes):
                self._run_on_arrays(values)
            else:
                self._run_bound(values)
        except _ERRORS as error:
            if not (self._accelerated and self._provider.empty_launch in str(error)):
                raise self._explain(str(error)) from None
            # Some kernels refuse an empty shard, and the CPU has little to do for one.
            own = {
                n: to_host(values[n]) if is_numeric(values[n]) else values[n] for n in self.reads
            }
            self._host_twin().run(own)
            values.update((name, own[name]) for name in self.writes)

    def _run_on_arrays(self, values: dict[str, Value]) -> None:
        """As `_run_bound` and with no more copies, but one call into onnxruntime, not dozens."""
        feeds = {name: values[name] for name in self.reads}
        results = self.session._sess.run(self.writes, feeds, self._run_options)
        values.update(zip(self.writes, results, strict=True))

    def _run_bound(self, values: dict[str, Value]) -> None:
        binding = self._binding
        try:
            for name in self.reads:
                value = values[name]
                if isinstance(value, np.ndarray):
                    binding.bind_ortvalue_input(name, borrow(value))
                elif value is not None:
                    binding.bind_ortvalue_input(name, value)
            for name, device in zip(self.writes, self._devices, strict=True):
                if isinstance(place := values.get(name), Destination):
                    binding.bind_ortvalue_output(name, borrow(place.array))
                else:
                    binding.bind_output(name, device)
            if self._accelerated:  # binding may have started copies, on another stream
                binding.synchronize_inputs()
            self.session._sess.run_with_iobinding(binding, self._run_options)
            results = binding.get_outputs()
            for index, name in enumerate(self.writes):
                value = results[index]
                if not value.has_value():
                    value = None
                elif self._devices[index] is HOST_DEVICE and is_numeric(value):
                    value = to_host(value)
                values[name] = value
        finally:
            binding.clear_binding_inputs()
            binding.clear_binding_outputs()

    def _model(self, scope: Scope, nodes: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(scope.header)
        graph, infos = model.graph, scope.infos
        graph.name = "segment"
        graph.node.extend(nodes)
        graph.initializer.extend(scope.constants[n] for n in reads(nodes) if scope.is_built_in(n))
        graph.input.extend(infos[name] for name in self.reads)
        graph.output.extend(infos.get(name, onnx.ValueInfoProto(name=name)) for name in self.writes)
        outputs = set(self.writes)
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


def unmet(requirement: str) -> InputError:
    return InputError(f"the inputs do not fit the model, which requires that {requirement}")


def _keep_host_nodes_on_host(scope: Scope, graph: onnx.GraphProto) -> None:
    for node in ops.walk(graph.node):
        placed = all(scope.location(name) == ops.HOST for name in writes([node]))
        # An accelerator's Shape kernel reads no data, and writes to host memory.
        measures = node.op_type in ("Shape", "Size") and scope.on_device(node.input[0])
        # An accelerator's Gather does not fail out of range.
        if (placed and not measures) or ops.REQUIRES in ops.metadata(node):
            node.metadata_props.add(**KEEP_ON_HOST)
