"""The rows that time `rewrite`."""

from functools import partial

import models
from tools.bench import stack
from tools.bench.peers import loading
from tools.bench.row import GRAPHSHARD, Contender, Row, Target
from tools.bench.workspace import Workspace

LOAD, MANY_RANKS, FEWER_NODES = "onnxruntime loading it", "tp=64", "a tenth of the nodes"
BLOCKS, WIDTH = 360, 48  # narrow, so that the nodes take the time and not the weights


def calls(workspace: Workspace) -> dict[str, Contender]:
    source = models.build("smollm2") / "model.onnx"
    return {
        LOAD: Contender(partial(loading.load, source)),
        GRAPHSHARD: Contender(partial(loading.rewrite, source, "tp=2")),
        MANY_RANKS: Contender(partial(loading.rewrite, source, MANY_RANKS)),
    }


def commands(workspace: Workspace) -> dict[str, Contender]:
    source = models.build("smollm2") / "model.onnx"
    return {
        LOAD: Contender(partial(loading.load_command, source)),
        GRAPHSHARD: Contender(partial(loading.rewrite_command, source, "tp=2")),
    }


def growing(workspace: Workspace) -> dict[str, Contender]:
    def contender(blocks: int) -> Contender:
        folder = workspace.folder(f"narrow{blocks}", partial(stack.write, blocks, width=WIDTH))
        return Contender(partial(loading.rewrite, folder / "model.onnx", "tp=2"))

    return {FEWER_NODES: contender(BLOCKS // 10), GRAPHSHARD: contender(BLOCKS)}


_row = partial(Row, rounds=3, warm_up=1, tolerance=None)
ROWS = [
    _row(
        "rewrite",
        "`rewrite` of SmolLM2, tp=2, as a call",
        calls,
        [Target(LOAD, at_most=3), Target(GRAPHSHARD, at_most=2, subject=MANY_RANKS)],
    ),
    _row(
        "rewrite-command",
        "the same as a command, imports included",
        commands,
        [Target(LOAD, at_most=3)],
    ),
    _row(
        "rewrite-nodes",
        f"`rewrite` of {BLOCKS} narrow blocks, tp=2",
        growing,
        [Target(FEWER_NODES, at_most=12)],
    ),
]
