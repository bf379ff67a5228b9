"""The manual's pages, and how their fenced blocks run. docs/architecture.md gives the conventions."""

import doctest
import io
import re
import shlex
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from typer.main import get_command

from graphshard.cli import app
from tests.cli.calling import call

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = get_command(app).commands

_SHOWN_ONLY = {"text", "json", "diff"}
_FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")
_STATUS = re.compile(r"# exit status (\d+)$")
_LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Block(NamedTuple):
    language: str
    text: str
    page: Path
    line: int

    @property
    def needs(self):
        """What the block says that it needs, beyond the manual's own files."""
        found = re.match(r"# Needs (.*)", self.text)
        return found and found[1]

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    return [Block(t.info, t.content, page, t.map[0] + 1) for t in tokens(page) if t.type == "fence"]


def flags(command):
    """Every spelling of every option of a command."""
    names = (name for option in command.params for name in (*option.opts, *option.secondary_opts))
    return {name for name in names if name.startswith("-")}


def commands(block):
    """Each command of a shell block, with the output that is shown for it, if any is."""
    text = block.text.replace("\\\n", " ")
    if block.language == "console":
        return [part.partition("\n")[::2] for part in re.split(r"(?m)^\$ ", text)[1:]]
    lines = text.splitlines() if block.language == "sh" else []
    return [(line, None) for line in lines if shlex.split(line, comments=True)]


def run(block, namespace):
    """Run a block in the current folder, and raise if it does not do what the page says."""
    if name := _FILE_NAME.match(block.text):
        Path(name[1]).write_text(block.text, encoding="utf-8")
    elif block.language == "python":
        exec(compile("\n" * block.line + block.text, block.page, "exec"), namespace)
    elif block.language == "pycon":
        _run_session(block, namespace)
    elif block.language in ("sh", "console"):
        for command, shown in commands(block):
            _run_command(block, command, shown)
    else:
        assert block.language in _SHOWN_ONLY, f"{block}: name its file or language"


def _run_session(block, namespace):
    test = doctest.DocTestParser().get_doctest(block.text, {}, "", str(block.page), block.line)
    test.globs, report = namespace, []
    runner = doctest.DocTestRunner(verbose=False, optionflags=_LOOSELY)
    result = runner.run(test, out=report.append, clear_globs=False)
    assert result.attempted and not result.failed, f"{block}\n{''.join(report)}"


def _run_command(block, command, shown):
    status, output = _execute(command)
    expected = _STATUS.search(command)
    told = f"{block}\n$ {command}\n{output}"
    assert status == int(expected[1] if expected else 0), f"exit status {status} at {told}"
    if shown is not None:
        assert doctest.OutputChecker().check_output(shown, output, _LOOSELY), (
            f"other output at {told}"
        )


def _execute(command):
    program, *args = shlex.split(command, comments=True)
    if program == "pip":  # tests/test_install.py installs for real
        return 0, ""
    if program == "make":  # the targets run these very tests, so only their names are checked
        command = shlex.join(["make", "--dry-run", "-C", str(ROOT), *args])
    if program == "graphshard" and not {"|", ">", "&&"} & {*args}:
        stream = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
        with redirect_stdout(stream), redirect_stderr(stream):
            return call(*args), stream.buffer.getvalue().decode()
    shell = ["bash", "-o", "pipefail", "-c", command]
    done = subprocess.run(shell, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout
