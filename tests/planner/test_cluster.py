import pytest

import graphshard
from graphshard import InputError
from graphshard.api.calibrate import _MATRICES, _ROWS, _SUM_LENGTH, _SUMS, _WIDTH, _link, _processor
from graphshard.planner.cluster import Cluster, Interconnect, Processor, read_cluster, write_cluster
from graphshard.planner.units import read_bytes, spell_bytes

TWO_LINKS = Cluster(4, within_host=Interconnect(1, 100), between_hosts=Interconnect(10, 1))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("4GB", 4 * 10**9),
        (" 4 GiB ", 4 << 30),
        ("512mb", 512 * 10**6),
        ("1.5G", 15 * 10**8),
        (".5Ki", 512),
        ("4\N{NO-BREAK SPACE}gb", 4 * 10**9),
        ("1000 bytes", 1000),
        (4e9, 4 * 10**9),
        ("4e9", 4 * 10**9),
    ],
)
def test_memory_as_people_type_it(text, count):
    assert read_bytes(text) == count


@pytest.mark.parametrize("text", ["", "0", "-1GB", "GB", "4XB", "1,5GB", "inf", True, "9" * 5000])
def test_bad_memory(text):
    with pytest.raises(InputError, match=r"--memory is .* such as 4GB"):
        read_bytes(text)


@pytest.mark.parametrize("count", [1, 999, 1000, 1001, 999_001, 1_005_000, 123_456_789_012])
def test_spelled_memory_is_just_enough(count):
    assert count <= read_bytes(spell_bytes(count)) <= count * 1.01


@pytest.mark.parametrize(
    ("op", "mesh", "axes", "seconds"),
    [
        ("AllReduce", {"a": 2, "b": 4}, "b", 4 + 1.5),
        ("AllReduce", {"b": 4, "a": 2}, "b", 40 + 150),
        ("AllGather", {"a": 2, "b": 4}, "ab", 30 + 700),
        ("AllGather", {"a": 2, "b": 3}, "b", 20 + 200),  # ranks 3, 4 and 5 are on two hosts
        ("ReduceScatter", {"a": 2, "b": 2}, "a", 1 + 0.5),
        ("AllToAll", {"b": 4}, "b", 3 + 0.75),
        ("Send", {"a": 2, "b": 4}, "a", 10 + 100),
        ("AllReduce", {"a": 1, "b": 4}, "a", 0),
    ],
)
def test_a_collective_takes_the_slowest_link_of_its_group(op, mesh, axes, seconds):
    assert TWO_LINKS.seconds(op, mesh, axes, 100) == seconds


def test_a_file_reads_back_and_may_leave_things_out(tmp_path):
    write_cluster(path := tmp_path / "c.toml", TWO_LINKS, ["a remark"])
    assert read_cluster(path) == TWO_LINKS
    path.write_bytes(b"\xef\xbb\xbf[Rank]\r\nNode-Latency = 0\r\nflops = 5\r\n")
    assert read_cluster(path) == Cluster(rank=Processor(flops=5, node_latency=0))
    path.write_text('version = 2\nprovider = "CUDA"')
    assert read_cluster(path).accelerated


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 3", "has version 3"),
        ('provider = "tpu"', "choose cpu, cuda"),
        ("hosts = 2", "has 'hosts', but takes only ranks_per_host"),
        ("ranks_per_host = 0", "whole number from 1 up"),
        ("rank = 3", r"make it a table, \[rank\]"),
        ("[rank]\nflops = nan", r"\[rank\] of the cluster .* flops = nan"),
        ('[within_host]\nbandwidth = "1GB"', "no quotes or unit"),
        ("# nothing", "is empty"),
        ("[between_hosts]\nbandwidth = 0", "bandwidth = 0"),
        ("[rank", "not valid TOML"),
    ],
)
def test_bad_cluster_files(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_cluster(tmp_path / "c.toml")


def test_calibration_recovers_the_machine_that_gave_the_timings():
    real = Cluster(4, Processor(1e11, 1e10, 1e-6), Interconnect(2e-5, 1e9))
    numbers = _MATRICES * _WIDTH**2
    read = 4 * numbers / 1e10
    products = [1, 1 + read, 1 + read + 2 * numbers * (_ROWS - 1) / 1e11]
    assert vars(_processor(products, 2 * _SUMS * 1e-6)) == pytest.approx(vars(real.rank))
    times = [real.seconds("AllReduce", {"x": 4}, "x", size) for size in (0, 4 * _SUM_LENGTH)]
    assert vars(_link(4, *times)) == pytest.approx(vars(real.within_host))


@pytest.mark.full
def test_calibrate_writes_what_it_measured_and_keeps_the_network(tmp_path, monkeypatch):
    monkeypatch.setattr("graphshard.api.calibrate._ROUNDS", 1)
    write_cluster(tmp_path / "c.toml", TWO_LINKS)
    measured = graphshard.calibrate(tmp_path / "c.toml", ranks=2)
    written = read_cluster(tmp_path / "c.toml")
    assert (written.ranks_per_host, written.between_hosts) == (2, TWO_LINKS.between_hosts)
    assert vars(written.rank) == pytest.approx(vars(measured.rank), rel=1e-3)
    assert vars(written.within_host) == pytest.approx(vars(measured.within_host), rel=1e-3)


def test_calibrate_refuses_before_it_measures(tmp_path):
    with pytest.raises(InputError, match="from 2 to"):
        graphshard.calibrate(tmp_path / "c.toml", ranks=1)
    with pytest.raises(InputError, match="does not exist"):
        graphshard.calibrate(tmp_path / "no" / "c.toml")
