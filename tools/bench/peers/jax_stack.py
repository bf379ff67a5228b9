"""The stack in JAX, on two host devices: weights in Megatron's layout, and the rest left to XLA."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tools.bench import stack
from tools.bench.row import Feed, Run

WHOLE = PartitionSpec()
# For a layer's weight, and for its bias.
LAYOUT = (
    dict.fromkeys(["q", "k", "v", "up"], (PartitionSpec(None, "tp"), PartitionSpec("tp")))
    | dict.fromkeys(["o", "down"], (PartitionSpec("tp", None), WHOLE))
    | dict.fromkeys(stack.NORMS, (WHOLE, WHOLE))
)


@contextmanager
def forward(model: Path, feed: Feed) -> Iterator[Run]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = jax.make_mesh((2,), ("tp",), axis_types=(AxisType.Auto,))
    layout = jax.tree.map(lambda spec: NamedSharding(mesh, spec), LAYOUT)
    blocks = [jax.device_put(block, layout) for block in stack.read(model)]
    compiled = jax.jit(_stack, out_shardings=NamedSharding(mesh, WHOLE))
    (hidden,) = jax.device_put(list(feed.values()), NamedSharding(mesh, WHOLE))
    yield lambda: [compiled(blocks, hidden).block_until_ready()]


def _stack(blocks: list[dict[str, Any]], x: Any) -> Any:
    for block in blocks:
        x += _attention(block, _norm(x, *block["before"]))
        wide = _linear(_norm(x, *block["after"]), *block["up"])
        x += _linear(jax.nn.gelu(wide, approximate=True), *block["down"])
    return x


def _attention(block: dict[str, Any], x: Any) -> Any:
    """Written out, as in the ONNX graph: on a CPU, `dot_product_attention` is no faster."""
    batch, tokens, _ = x.shape
    by_head = batch, tokens, stack.HEADS, stack.HEAD_SIZE
    q, k, v = (_linear(x, *block[name]).reshape(by_head).swapaxes(1, 2) for name in "qkv")
    mask = np.triu(np.full((tokens, tokens), -1e9, np.float32), 1)
    mixed = jax.nn.softmax(q @ k.mT * stack.HEAD_SIZE**-0.5 + mask) @ v
    return _linear(mixed.swapaxes(1, 2).reshape(x.shape), *block["o"])


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    return x @ weight + bias


def _norm(x: Any, gain: Any, bias: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * gain + bias
