"""`doctor`'s part on each rank: each collective, on values in the provider's memory."""

import os
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from graphshard.format import ops
from graphshard.format.element_types import DTYPES, ELEMENT_TYPES
from graphshard.runtime.execute.channel import Channel
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, to_host

COLLECTIVES = "AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Permute", ops.SEND
_TYPES = TensorProto.FLOAT, TensorProto.BFLOAT16, TensorProto.INT64
_ROWS = 256  # in all; enough that a transport takes its path for large messages


class Checkup:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def hosts(self) -> list[str]:
        return self._rank.share(os.uname().nodename)

    def faults(self, op: str) -> list[str]:
        """Where `op` gives another result than numpy does. The shards are uneven."""
        own = [
            f"rank {self._rank.number} got wrong {DTYPES[code].name} numbers"
            for code in _TYPES
            if not self._is_right(op, DTYPES[code])
        ]
        return [fault for faults in self._rank.share(own) for fault in faults]

    def _is_right(self, op: str, dtype: np.dtype[Any]) -> bool:
        number, size = self._rank.number, self._rank.mesh.size
        counts = _ROWS // size + np.arange(size) % 2
        starts, length = counts.cumsum() - counts, counts.sum()
        own = slice(starts[number], starts[number] + counts[number])
        whole = np.random.default_rng(0).integers(0, 9, (length, length))
        total, sources = size * whole + sum(r % 8 for r in range(size)), np.roll(range(size), 1)
        term = whole + number % 8
        cases: dict[str, tuple[Array, list[Any], dict[str, Any], Array]] = {
            "AllReduce": (term, [], {"reduction": "sum"}, total),
            "AllGather": (whole[own], [counts], {"dim": 0}, whole),
            "ReduceScatter": (term, [counts], {"dim": 0, "reduction": "sum"}, total[own]),
            "AllToAll": (
                whole[own],
                [starts, counts, counts],
                {"split_dim": 1, "concat_dim": 0},
                whole[:, own],
            ),
            "Permute": (term, [term.shape], {"sources": sources}, whole + sources[number] % 8),
            ops.SEND: (term, [], {}, whole),
        }
        x, sizes, attributes, expected = cases[op]
        x = x.astype(dtype)
        found = self._send(x) if op == ops.SEND else self._run(op, x, sizes, attributes)
        return found.dtype == dtype and np.array_equal(found, expected.astype(dtype))

    def _send(self, x: Array) -> Array:
        """Rank 0's `x`, passed as between pipeline stages."""
        channel = Channel(group := self._rank.transport.everyone, 0)
        if group.index:
            return np.asarray(channel.take())
        channel.send(x)
        group.flush()
        return x

    def _run(self, op: str, x: Array, sizes: list[Any], attributes: dict[str, Any]) -> Array:
        feeds = {f"sizes{at}": np.array(each, np.int64) for at, each in enumerate(sizes)}
        axes = list(self._rank.mesh)
        node = helper.make_node(
            op, ["x", *feeds], ["y"], domain=ops.DOMAIN, axes=axes, **attributes
        )
        graph = onnx.GraphProto(node=[node])
        for name, side in ("x", graph.input), ("y", graph.output):
            side.append(helper.make_tensor_value_info(name, ELEMENT_TYPES[x.dtype], None))
            side[-1].metadata_props.add(key=ops.LOCATION, value=ops.DEVICE)
        graph.input.extend(helper.make_tensor_value_info(n, TensorProto.INT64, None) for n in feeds)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
        placed = self._rank.engine.provider.upload(x)
        return to_host(Executor.of(self._rank, model).compute({"x": placed, **feeds})[0])
