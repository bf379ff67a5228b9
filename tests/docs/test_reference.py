"""The manual's links lead somewhere, and its reference pages leave nothing out."""

import inspect
import re
from urllib.parse import unquote, urlsplit

import pytest

import graphshard
from tests.docs.pages import COMMANDS, PAGES, ROOT, flags, tokens

SHARED = "Shared flags"


def read(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def sections(name):
    return dict(part.split("\n", 1) for part in re.split(r"(?m)^## ", read(name))[1:])


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def code_words(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def links(page):
    parts = (part for token in tokens(page) for part in token.children or ())
    targets = filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts))
    relative = (url for url in map(urlsplit, targets) if not url.scheme)
    return [
        ((page.parent / unquote(url.path or page.name)).resolve(), url.fragment) for url in relative
    ]


def anchors(page):
    """As GitHub makes them of headings."""
    parsed = tokens(page)
    titles = (parsed[at + 1].content for at, t in enumerate(parsed) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists(), f"{page.name} links to {path}"
        assert not anchor or anchor in anchors(path), f"{page.name} links to {path.name}#{anchor}"


def test_the_readme_lists_every_page():
    readme, *pages = (page.resolve() for page in PAGES)
    assert set(pages) <= {path for path, _ in links(readme)}


def test_pages_that_the_source_names_exist():
    files = [
        *ROOT.glob("graphshard/**/*.py"),
        *ROOT.glob("passes/*.py"),
        *ROOT.glob("tools/**/*.py"),
    ]
    text = " ".join(file.read_text(encoding="utf-8") for file in files)
    assert {ROOT / name for name in re.findall(r"\bdocs/[\w-]+\.md", text)} <= set(PAGES)


def test_the_map_has_every_folder():
    folders = {file.parent.name for file in ROOT.glob("graphshard/*/__init__.py")}
    rows = re.findall(r"(?m)^\| (.*?) \|", sections("architecture.md")["The folders"])
    assert set(re.findall(r"`(\w+)/`", " ".join(rows))) == folders


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_a_section_with_its_flags_and_no_others(name):
    page = sections("commands.md")
    tables = [part for part in page[SHARED].split("### ")[1:] if f"`{name}`" in part.split("|")[0]]
    rows = [row for text in (page[name], *tables) for row in text.splitlines() if row[:2] == "| "]
    listed = flags_in(" ".join(row.split(" | ")[0] for row in rows))
    assert listed == flags(COMMANDS[name])


@pytest.mark.parametrize("name", graphshard.__all__)
def test_a_public_name_is_described_with_its_parameters(name):
    page, item = read("api.md"), getattr(graphshard, name)
    assert re.search(rf"(?m)^(\| |#+ )`{name}[`(]", page)
    if inspect.isfunction(item) or item in (graphshard.Session, graphshard.Trainer):
        of_flags = {flag[2:].replace("-", "_") for flag in flags_in(read("commands.md"))}
        methods = {method for method in vars(item) if not method.startswith("_")}
        assert {*inspect.signature(item).parameters, *methods} <= code_words(page) | of_flags
