"""Objects that the tests put on ranks."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from graphshard import InputError
from graphshard.format import ops
from graphshard.format.element_types import ELEMENT_TYPES
from graphshard.format.sharded import ShardedModel
from graphshard.runtime.comm import collectives, transport
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.execute.inference import Inference, RunRequest, identify
from graphshard.runtime.execute.segment import Segment
from graphshard.runtime.values import is_numeric, to_host


def _device(value):
    return value.device_name() if is_numeric(value) and not isinstance(value, np.ndarray) else "cpu"


def _record(ran, step, values, *buffers):
    type(step).run(step, values, *buffers)
    ran.append({name: _device(value) for name, value in values.items()})


class Counting(Inference):
    def count(self):
        return len(self._kept)


class Probe:
    def __init__(self, rank, one_host=True):
        """Unless they are on `one_host`, the ranks have only their transport."""
        self.rank = rank
        if not one_host:
            rank.transport.everyone.mailbox = None
            transport.open_mailbox = lambda *_: None

    def collective(self, op, axes, attributes, inputs_by_rank, results=1, torch_tensors=False):
        """Run one node. Returns each rank's results, as shapes and bytes."""
        inputs = inputs_by_rank[self.rank.number]
        if torch_tensors:
            values = self._on_torch_tensors(op, axes, attributes, inputs, results)
        else:
            feeds = {f"in{index}": array for index, array in enumerate(inputs)}
            values = self._executor(op, axes, attributes, feeds, results).compute(feeds)
        return self.rank.share([[v.dtype.name, v.shape, v.tobytes().hex()] for v in values])

    def _executor(self, op, axes, attributes, feeds, results=1):
        outputs = [f"out{index}" for index in range(results)]
        node = onnx.helper.make_node(op, feeds, outputs, domain=ops.DOMAIN, axes=axes, **attributes)
        code = ELEMENT_TYPES[next(iter(feeds.values())).dtype]
        codes = {name: ELEMENT_TYPES[array.dtype] for name, array in feeds.items()}
        infos = [
            [
                onnx.helper.make_tensor_value_info(name, codes.get(name, code), None)
                for name in names
            ]
            for names in (feeds, outputs)
        ]
        graph, opset = (
            onnx.helper.make_graph([node], "one", *infos),
            onnx.helper.make_opsetid("", 18),
        )
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[opset])
        return Executor.of(self.rank, model)

    def _on_torch_tensors(self, op, axes, attributes, inputs, results):
        """The path of CUDA memory, on torch's CPU device."""
        import torch

        from graphshard.runtime.comm.torch_transport import TorchMemory

        memory = TorchMemory(torch.device("cpu"))
        data = [memory.borrow(array) for array in inputs[:results]]
        data = [memory.borrow(value) for value in memory.hand_over(data)]
        sizes = [array.tolist() for array in inputs[results:]]
        found = collectives.OPS[op](self.rank.group(axes), *data, *sizes, **attributes)
        return [to_host(value) for value in memory.hand_over(found)]

    def large(self, op, elements):
        """Move `elements` float32 values from rank 0. Returns each rank's first and last."""
        group, first = self.rank.group(list(self.rank.mesh)), self.rank.number == 0
        x = np.full(elements if first or op == "AllReduce" else 0, self.rank.number + 1, np.float32)
        x[-1:] = 7
        if op == "AllReduce":
            (y,) = collectives.all_reduce(group, x)
        elif op == "AllGather":
            (y,) = collectives.all_gather(group, x, [elements, 0], dim=0)
        else:
            (y,) = collectives.permute(group, x, [0 if first else elements], sources=[1, 0])
        return self.rank.share([len(y), y[:1].tolist(), y[-1:].tolist(), float(y.sum(dtype="f8"))])

    def total(self, axes, culprit=None, misdeed=None):
        """An AllReduce of the ranks' numbers, before which `culprit` does something else."""
        x = np.array([self.rank.number], np.float32)
        executor = self._executor("AllReduce", axes, {"reduction": "sum"}, {"x": x})
        if self.rank.number == culprit:
            if misdeed == "refuses":
                raise InputError("no such id")
            if misdeed == "dies":
                print("last words", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            if misdeed == "stalls":
                time.sleep(600)
            raise ZeroDivisionError("oops")
        return executor.compute({"x": x})[0]

    def open(self, path):
        self.inference = Inference(self.rank, path, identify(ShardedModel.load(path)))

    def infer(self, *arguments):
        """Run the open model. Returns its results, and then where each value lived after each step."""
        ran = []
        for step in self.inference.executor.steps:
            step.run = partial(_record, ran, step)
        return [*self.inference.run(RunRequest(*arguments)), ran]

    def segments(self):
        """For each segment, the names of its inputs and the ops of its nodes."""
        steps = self.inference.executor.steps
        models = [s.session._model_bytes for s in steps if isinstance(s, Segment)]
        graphs = [onnx.load_model_from_string(model).graph for model in models]
        return [([i.name for i in g.input], [n.op_type for n in g.node]) for g in graphs]

    def accelerated_nodes(self):
        """The nodes that onnxruntime says it gave to an accelerator."""
        steps = self.inference.executor.steps
        sessions = [step.session for step in steps if isinstance(step, Segment)]
        parts = [part for s in sessions for part in s.get_provider_graph_assignment_info()]
        away = [part for part in parts if part.ep_name != "CPUExecutionProvider"]
        return self.rank.share([[node.name, node.op_type] for p in away for node in p.get_nodes()])

    def kept(self):
        return self.rank.share([item.value.shape for item in self.inference._kept.values()])

    def size_computations(self):
        return self.inference.executor._cached_sizes.cache_info().misses

    def has_size_segment(self):
        return self.inference.executor._checks is not None

    def cut_off(self, kind, culprit):
        """Collectives of each kind, which `culprit` never joins. Returns what they give."""
        group = self.rank.group(list(self.rank.mesh))
        x = np.full((group.size, 1 << 15), group.index, np.float32)
        if self.rank.number == culprit:
            raise InputError("no such id")
        counts, starts = [1] * group.size, range(group.size)
        if kind == "sum":
            (y,) = collectives.all_reduce(group, x)
        elif kind == "gather":
            (y,) = collectives.all_gather(group, x[:1], counts, dim=0)
        elif kind == "exchange":
            (y,) = collectives.all_to_all(
                group, x, starts, counts, counts, split_dim=0, concat_dim=0
            )
        else:
            y = np.arange(group.size, dtype=np.uint8)[:, None].repeat(1 << 17, 1)
            for row in starts:
                group.post(y[row]) if row == group.index else group.take(y[row], row)
            group.flush()
        return y.mean(1).tolist()

    def holdings(self):
        """Each rank's open files and threads, and the number of its next MPI communicator."""
        held = [len(list(Path("/proc/self", part).iterdir())) for part in ("fd", "task")]
        if mpi := sys.modules.get("mpi4py.MPI"):
            held.append((comm := mpi.COMM_SELF.Dup()).handle)
            comm.Free()
        return self.rank.share(held)

    def echo(self, message):
        return message

    def processes(self):
        return self.rank.share([os.getpid(), os.getppid()])
