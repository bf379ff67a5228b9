"""When and where the nodes of a pipeline run.

A *phase* is one stage's turn. Of n stages, stage s goes forwards in phase s, and in training
backwards in phase 2n - 1 - s. Values pass only from a phase to later ones.
"""

from collections.abc import Iterable

import onnx_ir as ir

from graphshard.format.stages import Stages, read_stages, write_stages

PHASES = "graphshard.phases"


def set_phases(node: ir.Node, phases: Iterable[int]) -> None:
    """They are kept on the results, which outlive the rewriting of their node."""
    text = write_stages(phases)
    for value in node.outputs:
        value.metadata_props[PHASES] = text


def given_phases(node: ir.Node) -> Stages:
    given = (value.metadata_props.get(PHASES) for value in node.outputs)
    return read_stages(next(filter(None, given), ""))


def stage_in(phase: int, count: int) -> int:
    return min(phase, backward_phase(phase, count))


def backward_phase(stage: int, count: int) -> int:
    return 2 * count - 1 - stage
