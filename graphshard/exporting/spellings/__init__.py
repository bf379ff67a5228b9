"""torch functions that the exporter gets wrong, in terms of others that it gets right."""

from graphshard.exporting.spellings import kinks, layers, losses, recurrent  # noqa: F401
from graphshard.exporting.spellings.table import GRADIENTS, RESULTS

__all__ = ["GRADIENTS", "RESULTS"]
