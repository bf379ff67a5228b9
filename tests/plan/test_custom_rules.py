import pytest

import graphshard
from graphshard import InputError
from tests.harness import check

DISTANCES = """g (float[n, 4] a, float[5, 4] b) => (float[n, 5] y) {
    d = com.microsoft.CDist<metric = "sqeuclidean">(a, b)
    y = Relu(d)
}"""
SIZES = [{"n": 6}, {"n": 3}]


def test_an_equation_ends_a_fallback():
    assert check(DISTANCES, "x=2", "a=x,_", sizes=SIZES).fallbacks == ["CDist"]
    graphshard.register_rule("com.microsoft.CDist", "...k, jk -> ...j")
    sharded = check(DISTANCES, "x=2,y=2", "a=x,_", "b=y,_", weights="b", sizes=SIZES, strict=True)
    assert sharded.spec("d") == "[n:x, 5:y]"
    assert check(DISTANCES, "x=2", "a=_,x", sizes=SIZES).fallbacks == ["CDist"]


def test_a_function_reads_the_node_and_may_skip_empty_shards():
    @graphshard.register_rule("com.microsoft.CDist")
    def distances(op):
        adds_up = op.attribute("metric") == "sqeuclidean"
        return graphshard.Rule(["ik", "jk"], ["ij"], reduced="k" * adds_up, fragile=True)

    assert check(DISTANCES, "x=3", "a=_,x", sizes=SIZES).collectives == ["AllReduce"]
    assert check(DISTANCES.replace("sqeu", "eu"), "x=3", "a=_,x", sizes=SIZES).fallbacks


def test_a_rules_file(tmp_path):
    file = tmp_path / "rules.py"
    file.write_text(
        "import graphshard\ngraphshard.register_rule('com.microsoft.CDist', 'ik,jk->ij')"
    )
    assert not check(DISTANCES, "dp=2", sizes=SIZES, rules=file).fallbacks
    file.write_text("\nregister_rule()")
    with pytest.raises(InputError, match=r"rules\.py: line 2: NameError"):
        check(DISTANCES, "dp=2", sizes=SIZES, rules=file)
    with pytest.raises(InputError, match=r"none\.py: FileNotFoundError"):
        check(DISTANCES, "dp=2", sizes=SIZES, rules=tmp_path / "none.py")


def test_a_rule_of_another_rank_is_a_fallback_that_says_so():
    graphshard.register_rule("com.microsoft.CDist", "bik,jk->bij")
    with pytest.raises(InputError, match="its rule gives 'a' 3 dimensions, not 2"):
        check(DISTANCES, "x=2", "a=x,_", sizes=SIZES, strict=True)


@pytest.mark.parametrize(
    ("function", "message"), [(lambda op: 1 / 0, "ZeroDivisionError"), (lambda op: 1, "returns 1")]
)
def test_a_broken_function(function, message):
    graphshard.register_rule("com.microsoft.CDist")(function)
    with pytest.raises(InputError, match=message):
        check(DISTANCES, "dp=2", sizes=SIZES)


@pytest.mark.parametrize(
    ("op", "equation", "reduced", "message"),
    [
        ("", "i->i", "", "bad op name"),
        ("my.Op", "ij", "", "bad equation"),
        ("my.Op", "ij->i", "k", "has the letter 'k'"),
        ("my.Op", "ij->i", "i", "'i' is reduced"),
    ],
)
def test_bad_equations(op, equation, reduced, message):
    with pytest.raises(InputError, match=message):
        graphshard.register_rule(op, equation, reduced=reduced)
