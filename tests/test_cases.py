"""Tiny graphs of the kinds that partitioners get wrong. Each file's header says why."""

import json
import re
import shlex
from pathlib import Path

import onnx
import pytest

from tests.harness import check

CASES = sorted(Path(__file__).with_name("cases").glob("*.onnxtxt"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    text = path.read_text(encoding="utf-8")
    header = dict(re.findall(r"^# (\w+): *(.*)$", text, re.MULTILINE))
    mesh, *entries = shlex.split(header["plan"])[1::2]
    sharded = check(
        text,
        mesh,
        *entries,
        weights=header.get("weights", ""),
        feed=json.loads(header.get("feed", "{}")),
        sizes=json.loads(header.get("sizes", "{}")),
    )
    onnx.checker.check_model(sharded.model.proto, full_check=True)
    assert any(node.domain == "ai.graphshard" for node in sharded.nodes)
    if "most" in header:
        assert len(sharded.collectives) <= int(header["most"])
