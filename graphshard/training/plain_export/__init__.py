"""Undoing what plain `torch.onnx.export` does to parameters, as far as the file shows it.

Both of torch's exporters store equal parameters once, and a tied one twice.
"""

import onnx_ir as ir

from graphshard.training.plain_export import dynamo, legacy
from graphshard.training.plain_export.repair import Repair


def repair_parameters(model: ir.Model) -> Repair:
    """Changes `model`, but none of its outputs."""
    repair = Repair(model.graph)
    if dynamo.has_signature(model.graph):
        dynamo.repair_parameters(repair)
    else:
        if model.producer_name == "pytorch":
            legacy.part_merged(repair)
        legacy.tie_transposed(repair)
    return repair
