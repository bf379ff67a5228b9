"""The name of a rewrite in the cache: a digest of everything that decides its result.

Working it out loads no compiler, unless there are rules to register.
"""

import hashlib
import json
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.external import external_tensors
from graphshard.format.files import parse_model, read_content
from graphshard.input_sizes import as_arrays

_FILES = ("plan", "cluster")


class CacheKey(NamedTuple):
    digest: str
    complete: bool  # False if a rule is a function, whose behaviour no digest can cover


def cache_key(source: Path, request: Mapping[str, Any]) -> CacheKey:
    """`request` has keywords of `rewrite`. Its rules are registered already."""
    model = parse_model(content := read_content(source), source)
    places = (entry for tensor in external_tensors(model) for entry in tensor.external_data)
    locations = {entry.value for entry in places if entry.key == "location"}
    rules = _users_rules(model)
    described = dict(request) | {k: _file_digest(Path(request[k])) for k in _FILES if k in request}
    if "inputs" in request:
        arrays = as_arrays(request["inputs"], [info.name for info in model.graph.input])
        described["inputs"] = {name: np.shape(array) for name, array in arrays.items()}
    document = [
        _compiler_digest(),
        hashlib.sha256(content).hexdigest(),
        {name: _file_digest(source.parent / name) for name in sorted(locations)},
        rules,
        sorted(described.items()),
    ]
    text = json.dumps(document, default=_plain)
    return CacheKey(hashlib.sha256(text.encode()).hexdigest()[:32], None not in rules.values())


def _plain(item: object) -> object:
    """The order of a mesh's axes and of a plan's entries matters, and is kept."""
    if isinstance(item, Mapping):
        return dict(item)
    return list(item) if isinstance(item, Iterable) else repr(item)


def _file_digest(path: Path) -> str | None:
    """None for what is no plain file, which `rewrite` reports."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _users_rules(model: onnx.ModelProto) -> dict[str, str | None]:
    """The equation of each rule that may bear on `model`, or None for a function."""
    if "graphshard.rules.custom" not in sys.modules:
        return {}
    from graphshard.rules.custom import users_equations

    nodes = ops.walk([*model.graph.node, *(n for each in model.functions for n in each.node)])
    used = {f"{node.domain}.{node.op_type}" for node in nodes}
    # The compiler may bring in any of ONNX's own ops.
    return {op: text for op, text in users_equations().items() if op in used or "." not in op}


@cache
def _compiler_digest() -> str:
    """Of the source itself, since a version number does not change with every edit."""
    versions = onnx.__version__, onnxruntime.__version__, np.__version__, version("onnx-ir")
    digest = hashlib.sha256(repr(versions).encode())
    for package in "graphshard", "graphshard.passes":
        spec = find_spec(package)
        assert spec and spec.origin
        for file in sorted(Path(spec.origin).parent.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
