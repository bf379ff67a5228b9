"""The names of mesh axes that have a meaning."""

from graphshard.errors import InputError
from graphshard.sharding import Mesh

BATCH_AXES = ("dp", "fsdp", "depth", "row")  # outermost first
_OTHER_STRATEGIES = {*BATCH_AXES, "col", "cp", "pp"}


def style_axis(mesh: Mesh) -> str:
    free = [axis for axis in mesh if axis not in _OTHER_STRATEGIES]
    if "tp" in mesh or len(free) == 1:
        return "tp" if "tp" in mesh else free[0]
    problem = f"could mean {' or '.join(free)}" if free else f"has no axis of its own in {mesh}"
    raise InputError(f"it {problem}: name an axis tp, or give each dimension's axis, as in x,_")
