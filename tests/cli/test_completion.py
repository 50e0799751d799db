import shlex

import pytest

from tests.support import GUARD


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sta", ["stacks", "status"]),
        ("--max-re", ["--max-requeues", "--max-restarts"]),
        ("logs --ra", ["--rank", "--raw"]),
        ("report guarded-r", ["guarded-runs"]),
        ("explain job", ["job.log"]),
    ],
)
def test_bash_completes(work, typed, offered):
    (work.path / "guarded-runs").mkdir()
    (work.path / "job.log").touch()
    words = ["guarded-run", *typed.split()]
    script = f"""
        source <({GUARD} completion bash)
        COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
        $(complete -p guarded-run | sed 's/.*-F //; s/ .*//')
        echo "${{COMPREPLY[@]}}"
    """
    assert sorted(work.call(["bash", "-c", script]).stdout.split()) == offered


def test_bash_falls_back_to_file_names_for_the_users_own_command(work):
    script = f"source <({GUARD} completion bash); complete -p guarded-run"
    assert " -o default " in work.call(["bash", "-c", script]).stdout
