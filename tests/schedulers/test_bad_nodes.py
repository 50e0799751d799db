import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from guarded_run.cli.main import main
from guarded_run.schedulers.bad_nodes import BadNodes

DAY = 86400
FORMAT_1 = '{"format":1,"host":"n9","reason":"ECC","failed_at":1,"expires_at":1e11,"failures":1}\n'


@pytest.fixture
def bad(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))  # no scontrol
    for name in ("SLURM_CLUSTER_NAME", "PBS_JOBID", "_CONDOR_JOB_AD"):
        monkeypatch.delenv(name, raising=False)
    nodes = BadNodes("alps")
    nodes.path.parent.mkdir(parents=True)
    return nodes


def test_the_newest_comes_first_and_clusters_stay_apart(bad):
    bad.remember("n1", "ECC")
    bad.remember("n2", "ECC")
    assert (bad.current(), BadNodes("jura").current()) == (["n2", "n1"], [])


def test_a_node_is_forgiven_after_a_day_and_a_repeat_offender_later(bad, monkeypatch):
    for host in ("once", "twice", "twice"):
        bad.remember(host, "ECC")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 1.1 * DAY)
    assert bad.current() == ["twice"]
    monkeypatch.setattr(time, "time", lambda: now + 2.1 * DAY)
    assert bad.current() == []


def test_concurrent_writers_lose_nothing(bad):
    hosts = [f"n{index}" for index in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda host: BadNodes("alps").remember(host, "ECC"), hosts))
    assert sorted(bad.current()) == sorted(hosts)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary() | st.sampled_from([b"[" * 100_000, b'{"format":1,"host":3}', FORMAT_1[:30].encode()]))
def test_damage_costs_only_its_own_lines(bad, damage):
    bad.path.write_bytes(damage + b"\n" + FORMAT_1.encode())
    bad.remember("n1", "ECC")
    assert bad.current() == ["n1", "n9"]


def test_a_list_saved_by_a_windows_editor_is_read(bad):
    bad.path.write_text(FORMAT_1, encoding="utf-8-sig", newline="\r\n")
    assert bad.current() == ["n9"]


def test_a_newer_versions_lines_are_kept(bad):
    bad.path.write_text('{"format":2,"rack":"r4"}\n')
    bad.remember("n1", "ECC")
    assert bad.current() == ["n1"]
    assert '{"format":2,"rack":"r4"}' in bad.path.read_text()


def test_no_odd_name_and_no_token_is_stored(bad):
    bad.remember("n1 TimeLimit=1", "ECC")
    bad.remember("n2", "failed with hf_" + "a1B2" * 9)
    assert bad.current() == ["n2"]
    assert "a1B2" not in bad.path.read_text()


def test_an_unwritable_list_does_not_raise(bad):
    bad.path.mkdir()
    bad.remember("n1", "ECC")
    assert bad.current() == []


def test_the_command_adds_lists_and_clears(bad, capsys):
    def nodes(*words):
        assert main(["nodes", *words]) == 0
        return capsys.readouterr().out

    assert nodes("--exclude") == "\n"
    bad.remember("n1", "uncorrectable ECC error")
    nodes("--add", "gpu[09-10]", "--reason", "slow \x1b[2J link")
    assert nodes("--exclude") == "gpu09,gpu10,n1\n"
    assert "in 1d" in nodes() and "uncorrectable ECC error" in nodes() and "\x1b" not in nodes()
    nodes("--clear", "gpu09")
    listed = json.loads(nodes("--json"))["nodes"]
    assert [(node["cluster"], node["host"]) for node in listed] == [("alps", "gpu10"), ("alps", "n1")]
    nodes("--clear")
    assert nodes() == "No bad nodes are remembered.\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--exclude"], "--cluster, one of: alps, jura"),
        (["--cluster", "alps", "--clear", "n7"], "n7 is not in the list, which has: n1"),
        (["--cluster", "alps", "--add", "n[1-"], "write names like"),
        (["--cluster", "alps", "--add", "n1;ls"], "not a node's name"),
    ],
)
def test_bad_input_gets_one_line(bad, capsys, words, said):
    bad.remember("n1", "ECC")
    BadNodes("jura").remember("j1", "ECC")
    assert main(["nodes", *words]) == 125
    assert said in capsys.readouterr().err
