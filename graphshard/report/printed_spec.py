"""Reading back a spec that a sharded model holds only as text."""

import ast
import math
import re
from collections.abc import Mapping

from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.size import evaluate, parse, symbols


def read_spec(text: str, mesh: Mesh, sizes: Mapping[str, int]) -> ShardingSpec | None:
    """The spec that prints as `text`, at the given sizes; None if it has other symbols.

    >>> print(read_spec("[n:a, (3)(2*n:b)] partial max over c", Mesh("a=2,b=2,c=2"), {"n": 5}))
    [5:a, (3)(10:b)] partial max over c
    """
    dims, _, partial = text.partition(" partial ")
    # As Python, "(3)(n:b)" reads "(3)@(n|'b')".
    python = re.sub(r":([\w+]+)", r"|'\1'", dims).replace(")(", ")@(")

    def factors(node: ast.expr) -> list[tuple[int, list[str]]]:
        match node:
            case ast.BinOp(left, ast.MatMult(), right):
                return factors(left) + factors(right)
            case ast.BinOp(left, ast.BitOr(), ast.Constant(str(axes))):
                return [(factors(left)[0][0], axes.split("+"))]
        size = parse(ast.unparse(node))
        return [(evaluate(size, sizes, 0) if symbols(size) <= sizes.keys() else -1, [])]

    listed = ast.parse(python, mode="eval").body
    assert isinstance(listed, ast.List)
    shape = list(map(factors, listed.elts))
    if any(size < 0 for dim in shape for size, _ in dim):
        return None
    spec = ShardingSpec(mesh, tuple(math.prod(size for size, _ in dim) for dim in shape))
    for at, dim in enumerate(shape):
        outer = 1
        for size, axes in dim:
            spec, outer = spec.split(at, axes, outer=outer, units=size), outer * size
    reduction, _, axes_text = partial.partition(" over ")
    return spec.as_partial(axes_text.split("+"), reduction) if partial else spec
