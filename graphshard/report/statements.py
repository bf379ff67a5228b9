"""A model as a flat list of statements that refer to each other, and not to names."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, TypeProto, ValueInfoProto

from graphshard.errors import InputError
from graphshard.format import causes, ops
from graphshard.format.files import read_model
from graphshard.format.manifest import Manifest
from graphshard.format.sharded import ShardedModel
from graphshard.report.contents import contents, sharded_contents, tensor_type, type_name
from graphshard.sharding.size import FUNCTIONS
from graphshard.sharding.spec import COORDINATE_PREFIX

TEXT_SUFFIX = ".onnxtxt"
_OURS = "graphshard."
_IDENTIFIER = re.compile(r"[^\W\d]\w*")


class Use(NamedTuple):
    """One result of a statement."""

    statement: Statement
    result: int


@dataclass(eq=False)
class Statement:
    """An input, a constant, a node, an output, or a fact about the whole model."""

    op: str
    detail: str = ""  # attributes or contents
    names: list[str] = field(default_factory=list)  # of its results; never compared
    types: list[str] = field(default_factory=list)
    notes: str = ""  # graphshard's metadata
    operands: list[Use | None] = field(default_factory=list)
    # What each subgraph returns: these are the last operands.
    returns: list[tuple[str, int]] = field(default_factory=list)
    scope: str = ""  # the subgraph that it stands in, as attribute names
    owner: Statement | None = None  # the node that holds that subgraph
    is_node: bool = False
    public: bool = False  # its op and scope identify it

    @property
    def label(self) -> tuple[str, ...]:
        return self.scope, self.op, self.detail

    @property
    def sources(self) -> list[Statement]:
        return [use.statement for use in self.operands if use]


def read_graph(path: Path) -> onnx.ModelProto:
    """A model without its external data, from a binary file or from ONNX's text syntax."""
    if path.suffix.lower() != TEXT_SUFFIX:
        return read_model(path)
    try:
        return onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (onnx.parser.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not an ONNX text model in UTF-8: {error}") from None


def read_statements(path: Path) -> list[Statement]:
    model = read_graph(path)
    reader = _GraphReader(model.graph, path.parent)
    for opset in model.opset_import:
        reader.fact(f"opset {opset.domain or 'ai.onnx'}", str(opset.version))
    for key, text in ops.metadata(model).items():
        if key.startswith(_OURS) and key != causes.KEY:  # which holds names
            reader.fact(key.removeprefix(_OURS), text)
    if ops.MANIFEST in ops.metadata(model):
        reader.sharded(ShardedModel.load(path))
    reader.program(model.graph)
    for function in model.functions:
        reader.function(function)
    return reader.statements


class _GraphReader:
    def __init__(self, graph: GraphProto, folder: Path) -> None:
        self.statements: list[Statement] = []
        self.folder = folder
        self.weights: dict[str, str] = {}
        # A symbol that no input declares is a generated name.
        inner = (value for part in ops.graphs(graph) for value in (*part.value_info, *part.output))
        symbols = _symbols(inner) - _symbols(graph.input) - FUNCTIONS.keys()
        self.generated = {name for name in symbols if not name.startswith(COORDINATE_PREFIX)}

    def add(self, op: str, detail: str = "", **fields: Any) -> Statement:
        self.statements.append(Statement(op, detail, **fields))
        return self.statements[-1]

    def fact(self, subject: str, text: str) -> None:
        self.add(subject, text, public=True)

    def sharded(self, model: ShardedModel) -> None:
        manifest: Manifest = model.manifest
        self.fact("mesh", str(manifest.mesh))
        if manifest.fallbacks:
            self.fact("fallbacks", ", ".join(sorted(each.op for each in manifest.fallbacks)))
        digests = sharded_contents(model)
        self.weights = {w.name: f"{w.spec} {digests[w.name]}" for w in manifest.weights}

    def program(self, graph: GraphProto) -> None:
        if len(graph.output) > 1:
            self.fact("order of outputs", ", ".join(value.name for value in graph.output))
        for value, use in zip(graph.output, self.graph(graph, ChainMap(), "", None), strict=True):
            self.add(f"output {value.name}", operands=[use], public=True)

    def function(self, function: onnx.FunctionProto) -> None:
        scope = " ".join(filter(None, [f"{function.domain}.{function.name}", function.overload]))
        body = GraphProto(node=function.node, value_info=function.value_info)
        body.input.extend(ValueInfoProto(name=name) for name in function.input)
        body.output.extend(ValueInfoProto(name=name) for name in function.output)
        returned = self.graph(body, ChainMap(), scope, None)
        defaults = self.attributes(function.attribute_proto)
        self.add("function", defaults, operands=returned, scope=scope, public=True, is_node=True)

    def graph(
        self, graph: GraphProto, outer: ChainMap[str, Use], scope: str, owner: Statement | None
    ) -> list[Use | None]:
        """Read a graph whose nodes may stand in any order, and return its outputs."""
        declared = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
        values = outer.new_child()

        def define(op: str, detail: str, names: Iterable[str], **fields: Any) -> Statement:
            statement = self.add(op, detail, names=list(names), scope=scope, owner=owner, **fields)
            infos = [declared.get(name, ValueInfoProto()) for name in statement.names]
            statement.types = statement.types or [self.type(info.type) for info in infos]
            statement.notes = " | ".join(filter(None, [*map(self.notes, infos), statement.notes]))
            values.update({name: Use(statement, at) for at, name in enumerate(statement.names)})
            return statement

        def find(name: str) -> Use | None:
            if name and name not in values:
                define(f"undefined {name}", "", [name])
            return values[name] if name else None

        constants = {tensor.name: tensor for tensor in graph.initializer}
        for position, value in enumerate(graph.input):
            if value.name in self.weights:
                define("weight", self.weights[value.name], [value.name])
            else:
                default = constants.pop(value.name, None)
                detail = "" if default is None else contents(default, self.folder)
                op = f"input {position if scope else value.name}"
                define(op, detail, [value.name], public=not scope)
        for name, tensor in constants.items():
            define("constant", contents(tensor, self.folder), [name], types=[tensor_type(tensor)])
        for sparse in graph.sparse_initializer:
            define("constant", self.value(sparse), [sparse.values.name])
        defined = [
            define(
                _op(n), self.attributes(n.attribute), n.output, notes=self.notes(n), is_node=True
            )
            for n in graph.node
        ]
        for node, statement in zip(graph.node, defined, strict=True):
            statement.operands = list(map(find, node.input))
            while statement.operands and not statement.operands[-1]:
                statement.operands.pop()
            for name, subgraph in _subgraphs(node):
                returned = self.graph(subgraph, values, f"{scope} {name}".strip(), statement)
                statement.operands += returned
                statement.returns.append((name, len(returned)))
        return [find(value.name) for value in graph.output]

    def attributes(self, attributes: Iterable[AttributeProto]) -> str:
        def spell(attribute: AttributeProto) -> str:
            if attribute.ref_attr_name:
                return f"@{attribute.ref_attr_name}"
            return self.value(onnx.helper.get_attribute_value(attribute))

        plain = (a for a in attributes if a.type not in (a.GRAPH, a.GRAPHS))
        return ", ".join(sorted(f"{attribute.name}={spell(attribute)}" for attribute in plain))

    def value(self, value: Any) -> str:
        match value:
            case list():
                return f"[{', '.join(map(self.value, value))}]"
            case bytes():
                return repr(value.decode(errors="backslashreplace"))
            case float():
                return str(np.float32(value))
            case onnx.TensorProto():
                return f"{tensor_type(value)} {contents(value, self.folder)}"
            case onnx.SparseTensorProto():
                return f"sparse{list(value.dims)} {self.value([value.values, value.indices])}"
            case TypeProto():
                return self.type(value)
        return str(value)

    def type(self, proto: TypeProto) -> str:
        if not proto.HasField("tensor_type"):
            return self.anonymous(" ".join(str(proto).split()))
        tensor = proto.tensor_type
        dims = [
            str(d.dim_value) if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim
        ]
        shape = f"[{', '.join(dim or '?' for dim in dims)}]" if tensor.HasField("shape") else ""
        return type_name(tensor.elem_type) + self.anonymous(shape)

    def notes(self, proto: onnx.NodeProto | ValueInfoProto) -> str:
        entries: Mapping[str, str] = ops.metadata(proto)
        return "; ".join(
            f"{key.removeprefix(_OURS)} {self.anonymous(entries[key])}"
            for key in sorted(entries)
            if key.startswith(_OURS) and key != ops.CARRIES  # which holds a name
        )

    def anonymous(self, text: str) -> str:
        return _IDENTIFIER.sub(lambda word: "?" if word[0] in self.generated else word[0], text)


def _op(node: onnx.NodeProto) -> str:
    domain = "" if node.domain in ("", "ai.onnx") else f"{node.domain}."
    return domain + node.op_type + (node.overload and f":{node.overload}")


def _subgraphs(node: onnx.NodeProto) -> Iterable[tuple[str, GraphProto]]:
    for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.name, attribute.g
        yield from ((f"{attribute.name}{at}", graph) for at, graph in enumerate(attribute.graphs))


def _symbols(values: Iterable[ValueInfoProto]) -> set[str]:
    texts = {dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim}
    return {name for text in texts for name in _IDENTIFIER.findall(text)}
