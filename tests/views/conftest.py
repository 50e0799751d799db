import pytest

from guarded_run.cli.main import main


@pytest.fixture(autouse=True)
def empty_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "guarded-runs"


@pytest.fixture
def show(capfd):
    """Runs a subcommand, checks its exit code, and returns its stdout and stderr."""

    def run(*words, code=0):
        assert main([str(word) for word in words]) == code
        return capfd.readouterr()

    return run
