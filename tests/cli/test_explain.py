import gzip
import json
import subprocess

import pytest

from guarded_run.cli.main import main
from tests.made_logs import OOM, PEER_CLOSED, steps, traceback
from tests.support import GUARD

LOG = steps(1, 40) + traceback(OOM, "[rank2]: ")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


@pytest.fixture
def explain(tmp_path, capfd):
    def call(files, *words):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main(["explain", *words])
        out, err = capfd.readouterr()
        return code, json.loads(out) if "--json" in words else out, err

    return call


@pytest.mark.parametrize(("name", "content"), [("a.log", LOG), ("a.log.gz", gzip.compress(LOG.encode()))])
def test_json(explain, name, content):
    code, found, _ = explain({name: content}, name, "--json")
    assert (code, found["cause"], found["rank"], found["host"], found["last_step"]) == (
        0,
        "gpu-oom",
        2,
        None,
        40,
    )
    assert (found["evidence"][0]["line"], found["evidence"][0]["text"]) == (47, f"[rank2]: {OOM}")
    assert "micro batch" in found["advice"][0]


def test_standard_input():
    done = subprocess.run([GUARD, "explain", "-"], input=LOG, text=True, capture_output=True, check=True)
    assert done.stdout.startswith("Cause     gpu-oom\n")


def test_a_cut_gzip_is_read_as_far_as_it_goes(explain):
    code, found, err = explain({"a.gz": gzip.compress(LOG.encode())[:-6]}, "a.gz", "--json")
    assert (code, found["cause"], "damaged" in err) == (0, "gpu-oom", True)


@pytest.mark.parametrize(
    "name",
    ["run_x/attempt_0/{}/stderr.log", "1/rank.0{}/stderr", "train-rank{}.log", "77_{}_log.err"],
)
def test_a_folder_of_rank_logs(explain, name):
    files = {f"d/{name.format(rank)}": traceback(OOM if rank == 1 else PEER_CLOSED) for rank in range(3)}
    _, found, _ = explain(files | {"d/train.py": "KeyboardInterrupt\n"}, "d", "--json")
    assert (found["cause"], found["rank"], [group["count"] for group in found["groups"]]) == (
        "gpu-oom",
        1,
        [1, 2],
    )


def test_a_run_folder_tells_of_its_last_attempt(explain):
    files = {"r/attempt-9/output.log": "KeyError: 1\n", "r/attempt-10/output.log": steps(1, 2)}
    _, found, _ = explain(files | {"r/attempt-10/output.log.1": LOG}, "r", "--json")
    assert (found["cause"], found["last_step"]) == ("gpu-oom", 40)


def test_thousands_of_ranks_fit_one_screen(explain):
    errors = (f"{'ABCDEFG'[rank % 7]}aError: {'long words ' * 99}" for rank in range(2000))
    _, out, _ = explain({"a": "".join(traceback(e, f"[rank{r}]: ") for r, e in enumerate(errors))}, "a")
    assert len(out.splitlines()) <= 24 and max(map(len, out.splitlines())) <= 120
    assert "286 ranks (0, 7, 14, ...)" in out


@pytest.mark.parametrize("words", [(), ("--json",)])
def test_secrets_and_control_codes_are_not_repeated(explain, words):
    token = "hf_" + "a1B2" * 9
    _, out, _ = explain({"a": traceback(f"ValueError: {'.' * 70} {token} \x07\x9b")}, "a", *words)
    assert "a1B2" not in str(out) and "\x07" not in str(out) and "ValueError" in str(out)


def test_rules_come_from_the_settings(explain):
    files = {"a": "LINK DOWN\n", "c.toml": '[[rules]]\nmatch = "LINK DOWN"\ncause = "network"\n'}
    assert explain(files, "a", "--config", "c.toml", "--json")[1]["cause"] == "network"


@pytest.mark.parametrize(
    ("files", "message"),
    [({}, "no such log: a"), ({"a/x.pt": ""}, "no logs in a"), ({"a": LOG.encode("utf-16")}, "it is UTF-16")],
)
def test_what_cannot_be_read_is_refused_in_one_line(explain, files, message):
    code, _, err = explain(files, "a")
    assert (code, message in err, err.count("\n")) == (125, True, 1)
