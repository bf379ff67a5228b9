"""The command line: it parses, calls and prints. Commands import their work when they run."""

import io
import signal
import sys
from typing import Annotated

import typer

from graphshard.cli import (
    calibrate,
    describe,
    doctor,
    execute,
    export,
    generate,
    launch,
    plans,
    serve,
    train,
    transform,
)
from graphshard.cli.console import complain, exit_status
from graphshard.errors import GraphshardError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(transform.rewrite)
app.command()(execute.run)
app.command()(execute.verify)
app.command()(generate.generate)
app.command()(serve.serve)
app.command()(train.train)
app.command()(describe.explain)
app.command()(describe.diff)
app.command()(transform.unroll)
app.command()(plans.inspect)
app.command()(plans.annotate)
app.command()(plans.plan)
app.command()(calibrate.calibrate)
app.command()(doctor.doctor)
app.command()(export.export)
app.command(context_settings=launch.SETTINGS)(launch.launch)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"graphshard {version('graphshard')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Shard an ONNX model over a device mesh and run it on stock onnxruntime.

    Exit status: 0 success, 1 a difference was found or a run failed, 2 bad input.
    """


def main() -> None:
    # Unwind, as Ctrl-C does, so that partial files and ranks are cleaned up.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="graphshard")
    except (GraphshardError, OSError) as error:
        complain(f"error: {error}")
        sys.exit(exit_status(error))
