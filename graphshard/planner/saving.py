"""The planner's choice as a plan file."""

from collections import defaultdict

import tomlkit

from graphshard.format.files import PathLike
from graphshard.format.toml import write_toml
from graphshard.plan.syntax import PLAN_VERSION
from graphshard.planner.candidate import Choice
from graphshard.planner.units import spell_bytes


def write_choice(path: PathLike, choice: Choice) -> None:
    """`read_plan` reads it back to the same plan."""
    plan, best = choice.plan, choice.candidates[0]
    lengths: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for (name, dim), length in plan.input_sizes.items():
        lengths[name][dim] = length
    tables = {
        "version": PLAN_VERSION,
        "mesh": dict(plan.mesh),
        "shard": {entry.name: entry.spec for entry in plan.entries},
        "stage": {e.name: "all" if e.stage is None else e.stage for e in plan.stages},
        "cp": {} if plan.cp_attention == "gather" else {"attention": plan.cp_attention},
        "shape": {
            name: [own.get(dim, "_") for dim in range(max(own) + 1)]
            for name, own in lengths.items()
        },
    }
    heading = (
        f"# Chosen for {choice.objective}. Predicted: {best.seconds:.3g} s, and "
        f"{spell_bytes(best.memory)} on the fullest rank.\n"
        + "# That is with --recompute, which a plan does not hold: give it too.\n"
        * choice.recompute
        + "\n"
    )
    write_toml(path, heading + tomlkit.dumps({name: t for name, t in tables.items() if t}))
