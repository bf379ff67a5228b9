import os
import subprocess
import sys

import pytest

import graphshard
from graphshard import InputError
from graphshard.dropin import cache_key
from graphshard.dropin.rewrite_cache import cached_rewrite
from graphshard.format.sharded import ShardedModel
from tests.dropin.samples import floats, save, save_adapted

CUSTOM = """<ir_version: 10, opset_import: ["" : 20, "my" : 1]>
g (float[n,4] x) => (float[n,4] y) { h = Relu (x) y = my.Scale (h) }"""


@pytest.fixture
def path(tmp_path):
    return save_adapted(tmp_path / "model.onnx", save_as_external_data=True, location="data")


def change_a_byte(file):
    """Its size and its time stay as they are."""
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_rewrite_is_found_by_content_alone(path, tmp_path, cache, monkeypatch):
    first = cached_rewrite(path, mesh="tp=2")
    written = first.stat().st_ino, first.stat().st_mtime_ns
    assert cached_rewrite(path.rename(tmp_path / "renamed.onnx"), mesh="tp=2") == first
    assert (first.stat().st_ino, first.stat().st_mtime_ns) == written
    assert cache.stat().st_mode & 0o077 == 0

    path, plan = tmp_path / "renamed.onnx", tmp_path / "plan.toml"
    found = [first, cached_rewrite(path, mesh="tp=2", shard={"down": "_,_"})]
    for ranks in 2, 4:
        plan.write_text(f"[mesh]\ntp = {ranks}\n")
        found.append(cached_rewrite(path, plan=plan))
        assert ShardedModel.load(found[-1]).manifest.mesh.size == ranks
    change_a_byte(tmp_path / "data")
    found.append(cached_rewrite(path, mesh="tp=2"))
    monkeypatch.setattr(cache_key, "_compiler_digest", lambda: "a later graphshard")
    found.append(cached_rewrite(path, mesh="tp=2"))
    assert len(set(found)) == len(found)


def test_rules_count_as_content(tmp_path):
    def fallbacks():
        sharded = cached_rewrite(path, mesh="x=2", shard={"h": "x,_"})
        return len(ShardedModel.load(sharded).manifest.fallbacks)

    path, whole = save(tmp_path / "model.onnx", CUSTOM, n=1), []
    assert fallbacks() == 1
    graphshard.register_rule("my.Scale", "ij->ij")
    assert fallbacks() == 0
    graphshard.register_rule("my.Scale")(lambda op: graphshard.Rule(["ij"], ["ij"], whole=whole))
    split = cached_rewrite(path, mesh="x=2", shard={"h": "x,_"})
    assert cached_rewrite(path, mesh="x=2", shard={"h": "x,_"}) == split
    whole.append("i")
    assert cached_rewrite(path, mesh="x=2", shard={"h": "x,_"}) != split


def test_a_damaged_entry_is_written_again(path):
    entry = cached_rewrite(path, mesh="tp=2")
    weights = ShardedModel.load(entry).files[-1]
    content = weights.read_bytes()
    change_a_byte(weights)
    assert cached_rewrite(path, mesh="tp=2") == entry
    assert weights.read_bytes() == content


def test_a_failed_rewrite_leaves_nothing_and_a_foreign_cache_is_refused(path, cache, monkeypatch):
    with pytest.raises(InputError, match="nowhere"):
        cached_rewrite(path, mesh="tp=2", shard={"nowhere": "tp"})
    assert not list(cache.glob("*.partial"))
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    with pytest.raises(InputError, match="another user"):
        cached_rewrite(path, mesh="tp=2")


def test_under_a_launcher_one_rank_rewrites_and_then_none(path, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""if True:
        import sys, graphshard
        with graphshard.Session({str(path)!r}, mesh="x=2", shard={{"up": "_,x"}}, threads=1) as session:
            (folded,) = session.run(["folded"], {{"x": {floats(1, 16).tolist()}}})
        print(folded.shape, "compiled" if "onnx_ir" in sys.modules else "found")
    """)
    command = [sys.executable, "-m", "graphshard", "launch", "-n", "2", script]
    for compiled in 1, 0:
        printed = subprocess.check_output(command, text=True)
        assert (printed.count("(2, 8)"), printed.count("compiled")) == (2, compiled)
