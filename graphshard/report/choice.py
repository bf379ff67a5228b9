"""The planner's candidates as plain text."""

from graphshard.planner.candidate import Candidate, Choice
from graphshard.planner.units import spell_bytes
from graphshard.report.words import as_table, duration

_FASTEST_ROWS, _MISFIT_ROWS = 8, 4


def choice_text(choice: Choice) -> str:
    best, *others = choice.candidates
    misfits = [each for each in others if choice.memory and each.memory > choice.memory]
    hidden = set(misfits[_MISFIT_ROWS:])
    shown = [best, *[each for each in others if each not in hidden][:_FASTEST_ROWS]]
    rates = choice.objective == "throughput"
    titles = ["", "mesh", *["batch", "rows/s"] * rates, "time", "communication"]
    table = [
        [*titles, "weights", "activations", "memory", ""],
        *(_row(each, rates) for each in shown),
    ]
    notes = [f"and {rest:,} more"] if (rest := len(choice.candidates) - len(shown)) else []
    if not all(each.compiled for each in shown):
        notes.append("~ sketched, not compiled")
    return "\n".join([_heading(choice), "", as_table(table), *notes])


def _heading(choice: Choice) -> str:
    limit = f", within {spell_bytes(choice.memory)} a rank" if choice.memory else ""
    sizes = ", ".join(
        f"{name}={size}{' (assumed)' * (name in choice.assumed)}"
        for name, size in choice.sizes.items()
    )
    rows = [
        ["objective", choice.objective + limit],
        ["cluster", str(choice.cluster or "the default CPU cluster: see --cluster, and calibrate")],
        ["sizes", sizes + ": give --dim or --inputs" * bool(choice.assumed)],
    ]
    return as_table(row for row in rows if row[1])


def _row(each: Candidate, rates: bool) -> list[str]:
    return [
        "*" if each.verdict == "chosen" else "" if each.compiled else "~",
        str(each.mesh),
        *[f"{each.batch:,}", f"{each.batch / (each.seconds or 1):,.2f}"] * rates,
        duration(each.seconds),
        f"{each.communicating / (each.seconds or 1):.0%}",
        spell_bytes(each.weight_bytes),
        spell_bytes(each.activation_bytes),
        spell_bytes(each.memory),
        each.verdict,
    ]
