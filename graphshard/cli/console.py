"""What commands show: results on stdout, and messages and progress on stderr."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import typer

from graphshard.errors import GraphshardError, InputError
from graphshard.runtime.launch.launcher import UnjoinedError, is_writer

Progress = Callable[[str, int, int], None]
_LISTED_NAMES = 4


def show(result: object) -> None:
    typer.echo(result)


def complain(message: str) -> None:
    typer.echo(message, err=True)


def warn(*warnings: str) -> None:
    for warning in warnings:
        complain(f"warning: {warning}")


def some(names: Sequence[str]) -> str:
    """
    >>> some("abcdef")
    'a, b, c, d and 2 more'
    """
    more = f" and {len(names) - _LISTED_NAMES} more" if names[_LISTED_NAMES:] else ""
    return ", ".join(names[:_LISTED_NAMES]) + more


def exit_status(error: Exception) -> int:
    return 2 if isinstance(error, InputError | OSError) else 1


@contextmanager
def on_ranks(label: str) -> Iterator[Progress]:
    """`progress` for work that may join a launcher's ranks, of which only rank 0 tells errors."""
    if is_writer():
        with progress(label) as update:
            yield update
        return
    try:
        yield lambda label, done, total: None
    except UnjoinedError:
        raise
    except GraphshardError as error:
        raise typer.Exit(exit_status(error)) from None


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """A line that shows work going on, on a terminal only. A total of 0 means unknown."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda label, done, total: None
        return
    from rich import console
    from rich import progress as bars

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TimeElapsedColumn(),
    )
    terminal = console.Console(stderr=True)
    with bars.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)

        def update(step: str, done: int, total: int) -> None:
            nonlocal task, label
            if step != label:
                bar.remove_task(task)
                task, label = bar.add_task(step, total=None), step
            bar.update(task, completed=done, total=total or None)

        yield update
