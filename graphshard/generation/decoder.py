"""What a language model's inputs, outputs and graph say about how to feed it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.element_types import DTYPES
from graphshard.format.kv_cache import find_caches, token_axis
from graphshard.format.lengths import Lengths, flows_from
from graphshard.format.manifest import Boundary, Manifest
from graphshard.format.sharded import ShardedModel
from graphshard.format.stages import data_readers, makers, stage_count
from graphshard.generation.scheduler import UNLIMITED, Traits
from graphshard.lowering.appends import LAST_POSITIONS, PASTS, is_attention, window_of
from graphshard.lowering.logits import logits_among
from graphshard.runtime.signature import Argument, ModelSignature
from graphshard.runtime.values import Array, parse_type
from graphshard.sharding.size import evaluate, symbols

IDS, DECODER_IDS, MASK = "input_ids", "decoder_input_ids", "attention_mask"
_DECODER_MASK, _POSITIONS = "decoder_attention_mask", "position_ids"
_SIDE_INPUTS = MASK, _POSITIONS, "cache_position", "token_type_ids", "use_cache_branch"
_LONGEST = 1 << 20  # tokens, for a model that has no table of positions
# These take one scale over all rows and tokens of a run.
_MIXING = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QAttention"}

Rows = Sequence[Sequence[int]]
Padding = Literal["left", "right"]


@dataclass(frozen=True)
class CacheTensor:
    past: str
    present: str
    element_type: int
    shape: tuple[int, ...]  # of one sequence's at the start
    axis: int | None  # along which it grows
    appends: bool  # a step adds its tokens there, and changes no others
    of_source: bool  # an encoder's: the first step makes it, as long as the source
    window: int  # if it has room for a sliding window only, how many tokens that is
    stage: int | None  # the pipeline stage that makes it
    travels: bool  # other stages read it

    @property
    def is_foreseen(self) -> bool:
        """Whether its shape follows from the numbers of tokens."""
        return self.appends or self.of_source or bool(self.window) or self.axis is None


@dataclass(frozen=True)
class Decoder:
    """Plain data: the caller works it out, and sends it to the ranks."""

    ids: str
    inputs: dict[str, int]  # the element types of all but the cache
    scalars: tuple[str, ...]
    logits: str
    logits_rank: int
    stage: int | None  # the pipeline stage that makes the logits
    vocabulary_size: int
    caches: tuple[CacheTensor, ...]
    symbols: dict[str, tuple[str, int]]
    padding: Padding = "left"
    context_length: int = _LONGEST
    traits: Traits = Traits()  # noqa: RUF009 (it is frozen)

    @property
    def has_encoder(self) -> bool:
        return self.ids == DECODER_IDS

    def feed(self, tokens: Rows, pasts: Sequence[int], sources: Rows) -> dict[str, Array]:
        """All inputs but the cache, for rows of new `tokens` behind `pasts` cached ones.

        `sources` are what an encoder reads.
        """
        width, longest, feed = len(tokens[0]), max(pasts), {}
        for name, code in self.inputs.items():
            content: Any
            if name == self.ids:
                content = tokens
            elif self.has_encoder and name in (IDS, MASK):
                content = np.zeros((len(sources), max(map(len, sources))), DTYPES[code])
                for row, source in enumerate(sources):
                    content[row, : len(source)] = source if name == IDS else 1
            elif name in (MASK, _DECODER_MASK):
                content = np.ones((len(pasts), longest + width), DTYPES[code])
                for row, past in enumerate(pasts):
                    if past < longest:
                        start = 0 if self.padding == "left" else past + width
                        content[row, start : start + longest - past] = 0
            elif name == _POSITIONS:
                content = [range(past, past + width) for past in pasts]
            elif name == "cache_position":
                content = range(longest, longest + width)
            elif name == "token_type_ids":
                content = np.zeros((len(pasts), width))
            else:
                content = longest > 0 if name in self.scalars else [longest > 0]
            feed[name] = np.asarray(content, DTYPES[code])
        for name in self.scalars:
            feed[name] = feed[name].reshape(())
        return feed


def describe(model: ShardedModel, dims: Mapping[str, int]) -> Decoder:
    """Refuses a model that is no decoder. `dims` gives sizes of the cache that it leaves open."""
    signature, graph, manifest = ModelSignature(model), model.proto.graph, model.manifest
    inputs = {argument.name: argument for argument in signature.inputs}
    presents = find_caches(inputs, signature.outputs)
    if lone := [past for past, present in presents.items() if present is None]:
        raise InputError(f"cannot generate: no output goes with the input {lone[0]!r}")
    plain = {name: argument for name, argument in inputs.items() if name not in presents}
    ids = _find_ids(plain)
    logits = _find_logits(signature.outputs, presents.values())
    ends = {end.name: end for end in manifest.outputs}
    starts = {end.name: end for end in manifest.inputs}
    made = makers(graph) if stage_count(manifest.mesh) > 1 else None
    readers = data_readers(graph) if made is not None else {}
    attentions = _attentions(graph, [starts[past] for past in presents])

    def stage(name: str) -> int | None:
        return None if made is None else made.get(name, [0])[0]

    def cache(past: str, present: str) -> CacheTensor:
        shape, axis = _empty_shape(inputs[past], starts[past], ids, dims)
        window = window_of(attentions[past]) if past in attentions else 0
        appends = past in attentions or _appends(starts[past], ends[present], axis, ids, manifest)
        travels = not readers.get(past, set()) <= {stage(present)}
        of_source = ids.name == DECODER_IDS and axis is not None and "encoder" in past
        facts = shape, axis, appends and not (window or of_source), of_source, window
        kind = _element_type(inputs[past])
        return CacheTensor(past, present, kind, *facts, stage(present), travels)

    caches = tuple(cache(past, str(present)) for past, present in presents.items())
    decoder = Decoder(
        ids.name,
        {name: _element_type(argument) for name, argument in plain.items()},
        tuple(name for name, argument in plain.items() if not argument.shape),
        logits.name,
        len(spec.shape if (spec := ends[logits.name].spec) else logits.shape),
        stage(logits.name),
        _vocabulary_size(logits, ends[logits.name]),
        caches,
        manifest.symbols,
        "right" if attentions else "left",
    )
    lengths = Lengths(graph, lambda positions: _example(decoder, positions), manifest.weights)
    mixes = mixes_rows(graph)
    rows_first = all(
        not isinstance(each.shape[0], int) and ids.shape[0] not in each.shape[1:]
        for each in (ids, *(inputs[past] for past in presents))
    )
    reads_sources = not decoder.has_encoder or logits.name in flows_from(graph, [MASK])
    traits = Traits(
        has_cache=bool(caches),
        batches=bool(caches) and rows_first and reads_sources and not mixes,
        pads=not decoder.has_encoder and _can_pad(decoder, graph, attentions),
        is_coarse=logits.type != "tensor(float)" or any(map(_rounds, ops.walk(graph.node))),
        rewinds_until=min((UNLIMITED if c.appends else c.window for c in caches), default=0),
        switches=tuple(sorted(length for length in lengths.switches() if length > 1)),
        steady_until=0 if mixes else lengths.steady_until() or UNLIMITED,
    )
    return replace(decoder, traits=traits, context_length=lengths.limit() or _LONGEST)


def mixes_rows(graph: onnx.GraphProto) -> bool:
    """Whether a row's results depend on the other rows of its batch."""
    return any(node.op_type in _MIXING for node in ops.walk(graph.node))


def _example(decoder: Decoder, positions: range) -> dict[str, Array]:
    """Inputs with the shapes of a step."""
    feed = decoder.feed([[0] * len(positions)], [positions.start], [[0]])
    for cache in decoder.caches:
        feed[cache.past] = np.broadcast_to(np.nan, [n or positions.start for n in cache.shape])
    return feed


def _rounds(node: onnx.NodeProto) -> bool:
    """Whether it keeps only a few bits of the numbers that a run computes."""
    level = next((each.i for each in node.attribute if each.name == "accuracy_level"), 0)
    return level > 1 or node.op_type in ("QMoE", "QuantizeLinear")


def _attentions(graph: onnx.GraphProto, pasts: Iterable[Boundary]) -> dict[str, onnx.NodeProto]:
    """The GroupQueryAttention that reads each past, whole or in shards."""
    names = {name: past.name for past in pasts for name in (past.name, past.shard)}
    nodes = filter(is_attention, ops.walk(graph.node))
    return {names[name]: node for node in nodes for name in node.input[PASTS] if name in names}


def _can_pad(
    decoder: Decoder, graph: onnx.GraphProto, attentions: Mapping[str, onnx.NodeProto]
) -> bool:
    """Whether the model learns of each row's own length and positions from its inputs' values."""
    growing = [cache for cache in decoder.caches if cache.axis is not None]
    if not growing:
        return not decoder.inputs.keys() & {"cache_position", "use_cache_branch"}
    masked = flows_from(graph, [MASK])
    if attentions:
        lengths = {node.input[LAST_POSITIONS] for node in attentions.values()}
        return lengths <= masked and all(cache.past in attentions for cache in growing)
    is_told = decoder.logits in masked and decoder.logits in flows_from(graph, [_POSITIONS])
    return is_told and all(cache.appends for cache in growing)


def _appends(
    past: Boundary, present: Boundary, axis: int | None, ids: Argument, manifest: Manifest
) -> bool:
    """Whether the present is as long as the whole text, however long that is."""
    if not (past.spec and present.spec) or axis is None:
        return False
    cached, new, length = 1 << 30, 3, present.spec.shape[axis]
    sizes = {
        symbol: cached + new if name in (MASK, _DECODER_MASK) else new if dim == 1 else cached
        for symbol, (name, dim) in manifest.symbols.items()
        if dim == axis or (dim == 1 and name in (ids.name, _POSITIONS, MASK, _DECODER_MASK))
    }
    return (
        token_axis(past.spec.shape, present.spec.shape) == axis
        and symbols(length) <= sizes.keys()
        and evaluate(length, sizes, 0) == cached + new
    )


def _find_ids(inputs: Mapping[str, Argument]) -> Argument:
    known = {*_SIDE_INPUTS, *([IDS, _DECODER_MASK] if DECODER_IDS in inputs else [])}
    names = [name for name in inputs if name not in known]
    if len(names) != 1:
        usual = ", ".join([IDS, DECODER_IDS, *_SIDE_INPUTS])
        odd = [name for name in names if name not in (IDS, DECODER_IDS)]
        cause = f"nothing is known to feed {odd[-1]!r}" if odd else "no input takes token ids"
        raise InputError(f"cannot generate: {cause}; a language model takes {usual} and past_*")
    ids = inputs[names[0]]
    if "int" not in ids.type or len(ids.shape) != 2:
        raise InputError(f"cannot generate: the input {ids.name!r} is no matrix of token ids")
    return ids


def _find_logits(outputs: Mapping[str, Argument], cache: Iterable[str | None]) -> Argument:
    if (name := logits_among(outputs)) is None:
        others = ", ".join(sorted(outputs.keys() - set(cache)))
        raise InputError(
            f"cannot generate: one output must be the `logits` of a language model, "
            f"but the model has {others}"
        )
    return outputs[name]


def _vocabulary_size(logits: Argument, known: Boundary) -> int:
    for size in (*logits.shape[-1:], *(known.spec.shape[-1:] if known.spec else ())):
        if isinstance(size, int):
            return size
    return 2**31  # the model itself will refuse a token that it lacks


def _empty_shape(
    past: Argument, known: Boundary, ids: Argument, dims: Mapping[str, int]
) -> tuple[tuple[int, ...], int | None]:
    """Inference may know a size, such as a head's, that the model declares by name only."""
    inferred = known.spec.shape if known.spec else past.shape
    shape: list[int] = []
    unknown = {}
    for at, (declared, size) in enumerate(zip(past.shape, inferred, strict=True)):
        if isinstance(size, int):
            shape.append(size)
        elif not at or (declared and declared == ids.shape[0]):
            shape.append(1)
        elif isinstance(declared, str) and declared in dims:
            shape.append(dims[declared])
        else:
            shape.append(0)
            unknown[at] = str(declared)
    if len(unknown) > 1:
        raise InputError(
            f"cannot tell which dimension of {past.name!r} counts tokens: "
            f"give all but one of {', '.join(unknown.values())} with --dim"
        )
    return tuple(shape), next(iter(unknown), None)


def _element_type(argument: Argument) -> int:
    code: int = parse_type(argument.type).tensor_type.elem_type
    if code not in DTYPES:
        raise InputError(f"cannot generate: the input {argument.name!r} is a {argument.type}")
    return code
