"""`explain --html`: an explanation as one page that needs no network."""

import base64
import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from rich.filesize import decimal

from graphshard.format import ops, stages
from graphshard.format.causes import Cause, Tensor
from graphshard.format.external import byte_count
from graphshard.format.files import PathLike, atomic
from graphshard.format.sharded import ShardedModel
from graphshard.format.weights import bits
from graphshard.report import words
from graphshard.report.balance import imbalances
from graphshard.report.explanation import Explanation
from graphshard.report.layers import LayerInfo, layer_tree
from graphshard.report.why import Teller
from graphshard.sharding import Mesh
from graphshard.sharding.size import static

_COLOURS = 6  # of mesh axes, in the style sheet
_SHADES = 8


def write_page(
    path: PathLike, report: Explanation, model: ShardedModel, cluster: PathLike | None
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    spellings = words.count, words.duration, words.percent, words.plural, words.ranks
    environment.filters |= {f"as_{spell.__name__}": spell for spell in spellings}
    environment.filters["as_bytes"] = decimal
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    style, script = (
        (files(__package__) / "templates" / name).read_text(encoding="utf-8")
        for name in ("page.css", "page.js")
    )
    text = environment.get_template("page.html").render(
        page=_Page(report, model),
        report=report,
        title=model.path.name,
        cluster=cluster and Path(cluster).name,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace", newline="\n")


class _Page:
    """What the template asks for, beyond the explanation itself."""

    def __init__(self, report: Explanation, model: ShardedModel) -> None:
        self._mesh, self._teller = report.mesh, Teller(model)
        names = "|".join(map(re.escape, report.mesh))
        self._axis_in_spec = re.compile(rf"(?:(?<=[:+])|(?<= over ))({names})\b")
        self.imbalances = list(imbalances(report))
        self.columns = _columns(report.mesh)
        # The axes that run down the picture of the ranks and last across it, if one spans a row.
        axes = [axis for axis, size in report.mesh.items() if size > 1]
        self.rows_by = axes if axes and report.mesh[axes[-1]] == self.columns else []
        self.numbers = {name: at for at, name in enumerate(self._teller.tensors)}
        self.results = {t.node: t.name for t in reversed(self._teller.tensors.values())}
        self.fallen = {fallback.node for fallback in report.fallbacks}
        self._all_stages = range(stages.stage_count(report.mesh))
        self._weights = dict(_weight_bytes(model))
        self._sent: defaultdict[str, list[str]] = defaultdict(list)
        for each in report.collectives:
            if each.op != ops.RECV:
                self._sent[each.value].append(each.op)
        self._stages = {weight.name: weight.stages for weight in model.manifest.weights}
        self.layers = layer_tree(list(self._teller.tensors.values()), self._traits)

    def _traits(self, tensor: Tensor) -> Hashable:
        return *self._sent.get(tensor.name, ()), self._stages.get(tensor.name)

    def colour(self, axis: str) -> int:
        return list(self._mesh).index(axis) % _COLOURS

    def pieces(self, spec: str) -> list[str]:
        """A spec's text, where every second piece is a mesh axis."""
        return self._axis_in_spec.split(spec)

    def shade(self, amount: int, most: int) -> int:
        """From zero, so that amounts that are nearly equal look it."""
        return round(amount * (_SHADES - 1) / most) if most else 0

    def sent(self, tensors: Iterable[Tensor]) -> Counter[str]:
        return Counter(op for t in tensors for op in self._sent.get(t.name, ()))

    def held(self, tensors: Iterable[Tensor]) -> tuple[int, int]:
        """The bytes of their weights on the rank that has most, and in all."""
        by_stage: Counter[int] = Counter()
        total = 0
        for name in (tensor.name for tensor in tensors if tensor.name in self._weights):
            own, whole = self._weights[name]
            by_stage.update(dict.fromkeys(self._stages.get(name) or self._all_stages, own))
            total += whole
        return max(by_stage.values(), default=0), total

    def axes(self, tensors: list[Tensor]) -> Iterator[tuple[str, str]]:
        """Each axis that splits some of them, or that holds their weights on some stages."""
        for axis in self._mesh:
            if any(axis in t.split or axis in t.partial for t in tensors):
                yield axis, axis
        if held := {stage for t in tensors for stage in self._stages.get(t.name, ())}:
            yield stages.AXIS, f"stage {words.runs(sorted(held))}"

    def label(self, tensor: Tensor, layer: LayerInfo) -> tuple[str, str]:
        """The part of its module's path that `layer` does not show, and its own name."""
        path = f"{layer.path}."
        if tensor.role == "weight":
            own = (name for name in (tensor.name, *tensor.aliases) if name.startswith(path))
            return "", next(own, [*tensor.aliases, tensor.name][0]).removeprefix(path)
        inner = tensor.module.startswith(path) or not layer.path
        # The legacy exporter spells the module in each name.
        spelled = layer.path and tensor.name.startswith("/")
        name = tensor.name.rpartition("/")[2] if spelled else ""
        return tensor.module.removeprefix(path) if inner else "", name or tensor.name

    def is_layer(self, member: LayerInfo | Tensor) -> bool:
        return isinstance(member, LayerInfo)

    def answers(self) -> dict[str, Any]:
        """For the script. A step is its value, state, text, and the number of the next step."""
        teller = self._teller
        steps: list[tuple[int, str, str, int | None]] = []
        numbers: dict[tuple[Cause | None, str], int] = {}

        def first_step(tensor: Tensor, axis: str) -> int:
            if (last := tensor.causes.get(axis)) is None:
                step = teller.without_cause(tensor, axis)
                steps.append((self.numbers[step.value], step.state, step.text, None))
                return len(steps) - 1
            for cause in reversed(last.chain(until=lambda cause: (cause, axis) in numbers)):
                step, after = teller.step(cause, axis), numbers.get((cause.after, axis))
                numbers[cause, axis] = len(steps)
                steps.append((self.numbers.get(step.value, -1), step.state, step.text, after))
            return numbers[last, axis]

        tensors = [
            (t.name, teller.about(t), [first_step(t, a) for a in teller.axes], teller.moves(t))
            for t in teller.tensors.values()
        ]
        axes = [(axis, self.colour(axis)) for axis in teller.axes]
        return {"axes": axes, "tensors": tensors, "steps": steps}


def _columns(mesh: Mesh) -> int:
    """For a picture of the ranks that is nearly square, with rows that end where an axis does.

    >>> [_columns(Mesh(text)) for text in ("tp=2", "dp=2,tp=4", "dp=128,tp=8", "tp=1000")]
    [2, 4, 32, 40]
    """
    sizes = [size for size in mesh.values() if size > 1]
    if sizes and sizes[-1] <= mesh.size <= 8 * sizes[-1] <= 128:
        return sizes[-1]
    side = math.isqrt(mesh.size - 1) + 1
    return next((count for count in range(side, 2 * side) if mesh.size % count == 0), side)


def _weight_bytes(model: ShardedModel) -> Iterator[tuple[str, tuple[int, int]]]:
    for tensor in model.proto.graph.initializer:
        yield tensor.name, (byte_count(tensor), byte_count(tensor))
    for weight in model.manifest.weights:
        own, whole = (
            math.prod(static(shape)) * bits(weight.dtype) // 8
            for shape in (weight.spec.local_shape(0), weight.spec.shape)
        )
        yield weight.name, (own, whole)
