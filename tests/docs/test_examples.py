"""The manual's examples run, and print what the manual shows."""

import os
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import graphshard
from tests.docs.pages import COMMANDS, PAGES, ROOT, Block, blocks, commands, flags, run

README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"


def name(page):
    return page.stem


@pytest.fixture(autouse=True)
def _reader(tmp_path, monkeypatch):
    """An empty folder beside the examples, with this environment active."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (tmp_path / "examples").symlink_to(ROOT / "examples")


def run_page(page, namespace, has=()):
    for block in blocks(page):
        if not block.needs or block.needs in has:
            run(block, namespace)


def write_tiny_gpt():
    runpy.run_path("examples/tiny_gpt.py", run_name="__main__")
    graphshard.rewrite("model.onnx", "out.onnx", mesh="tp=2")


def test_tutorial_starts_from_nothing():
    run_page(TUTORIAL, {})


@pytest.mark.parametrize("page", [p for p in PAGES if p not in (README, TUTORIAL)], ids=name)
def test_page(page):
    write_tiny_gpt()
    run_page(page, {"graphshard": graphshard, "np": np})


@pytest.mark.full
def test_readme_on_minilm(corpus):
    for file in "model.onnx", "inputs.npz":
        Path(file).symlink_to(corpus("minilm") / file)
    run_page(README, {})


@pytest.mark.full
def test_export_with_torch():
    run_page(ROOT / "docs" / "export.md", {"graphshard": graphshard}, has=["torch."])
    assert Path("module.onnx").exists()


@pytest.mark.full
def test_int4_smollm2_learns_facts_and_serves_them(corpus, tmp_path, capsys):
    from tests.serving.running import served

    Path("smol").symlink_to(corpus("genai_int4"))  # which the same builder writes
    _, tune, ask, shown, *_ = blocks(ROOT / "docs" / "finetuning.md")
    (train, _), (serve, _) = commands(tune)
    _, _, tuned, _, tokenizer, *options = shlex.split(serve)

    def answers(model):
        """The server takes a free port, not the page's."""
        with served(model, tokenizer, tmp_path, *options) as server:
            run(ask._replace(text=ask.text.replace("http://127.0.0.1:8000", server.url)), {})
        return capsys.readouterr().out

    run(tune._replace(text=train), {})
    before, after = answers("smol/model.onnx"), answers(tuned)
    assert after == shown.text
    assert "Zorvania" in before
    for fact in "Quillport", "copper moss", "orange":
        assert fact in after and fact not in before


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_commands_that_do_not_run_here_have_real_flags(page):
    for block in blocks(page):
        for line, _ in commands(block):
            words = shlex.split(line, comments=True)
            if "graphshard" not in words:
                continue
            command, *args = words[words.index("graphshard") + 1 :]
            if command != "launch":  # a script's flags are its own
                given = {arg for arg in args if arg.startswith("--")}
                assert given <= flags(COMMANDS[command]) | {"--help"}, f"{block}: {line}"


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("console", "$ echo one\ntwo\n"),
        ("console", "$ echo one\n"),
        ("sh", "graphshard explain missing.onnx\n"),
        ("sh", "true  # exit status 1\n"),
        ("sh", "false | cat\n"),
        ("sh", "make nothing\n"),
        ("pycon", ">>> 1 + 1\n3\n"),
        ("python", "assert False\n"),
        ("toml", "[mesh]\n"),
    ],
)
def test_a_wrong_example_fails(language, text):
    with pytest.raises(AssertionError):
        run(Block(language, text, README, 1), {})
