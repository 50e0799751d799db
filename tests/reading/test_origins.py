import pytest

from guarded_run.reading.origins import Layout, RankSplitter
from tests.made_logs import OOM, read, traceback

TWO_NODES = Layout(launcher="torchrun", nodes=2, ranks_per_node=4)


@pytest.mark.parametrize(
    ("prefix", "layout", "rank", "host"),
    [
        ("[rank12]: ", None, 12, None),
        ("[default3]:", None, 3, None),
        ("[default3]:", TWO_NODES, None, None),
        ("[default3]:", Layout(launcher="torchrun", nodes=2, ranks_per_node=4, node_rank=1), 7, None),
        ("1: [default3]:", TWO_NODES, 7, None),
        ("1: ", TWO_NODES, None, None),
        (" 5: ", Layout(launcher="srun"), 5, None),
        ("[rank1]:[rank9]: ", None, 9, None),
        ("[1,6]<stderr>:", None, 6, None),
        ("[prterun-n1-77@1,6]<stderr>: ", None, 6, None),
        ("[1,mpirank:6,algo-2]<stderr>:", None, 6, "algo-2"),
        ("[4] ", Layout(launcher="mpich"), 4, None),
        ("x3006c0s1b0n0 11: ", None, 11, "x3006c0s1b0n0"),
        ("worker-2: [rank17]: ", None, 17, "worker-2"),
        ("\x1b[36m(Worker pid=88, ip=10.0.0.7)\x1b[0m ", None, None, "10.0.0.7"),
        ("2027-01-02T10:00:00.123Z [rank2]: ", None, 2, None),
    ],
)
def test_a_prefix_names_the_rank_and_host(prefix, layout, rank, host):
    found = read(traceback(OOM, prefix), layout).diagnose()
    assert (found.cause, found.rank, found.host, found.headline) == ("gpu-oom", rank, host, OOM)


def test_nccl_names_the_host():
    assert read("gpu7:11:12 [3] alloc.h:1 NCCL WARN Cuda failure 'out of memory'\n").diagnose().host == "gpu7"


@pytest.mark.parametrize("size", [1, 7, 300, 10_000])
def test_lines_are_split_by_rank_whatever_the_chunks(size):
    long = b"[rank0]: " + b"x" * 900 + b"\n"
    data = (
        b"[rank1]: a\nplain\n" + long + b"y" * 900 + b"[rank5]: no\n12: items\n[1,2]<stdout>:b\n[rank1]: c\n"
    )
    splitter, copies = RankSplitter(Layout()), {}
    for start in range(0, len(data), size):
        for rank, part in splitter.split("out", data[start : start + size]).items():
            copies[rank] = copies.get(rank, b"") + part
    assert copies == {0: long, 1: b"[rank1]: a\n[rank1]: c\n", 2: b"[1,2]<stdout>:b\n"}


def test_a_bare_label_counts_only_under_its_launcher():
    assert RankSplitter(Layout(launcher="srun")).split("out", b" 3: a\n") == {3: b" 3: a\n"}
    assert RankSplitter(Layout()).split("out", b" 3: a\n") == {}
