"""The manual's examples work, and its links lead somewhere."""

import re
import shlex
import shutil
import sys

import pytest

from guarded_run.cli import SUBCOMMANDS
from guarded_run.cli.main import load
from guarded_run.commands.launch import LaunchHistory
from guarded_run.reading.rules import Rulebook
from guarded_run.settings import Settings
from guarded_run.settings_sources import load_settings
from guarded_run.supervisor.relaunch import Relauncher
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in pages
        for number, block in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
        )
    ]


def test_the_readmes_first_command_installs_and_recovers(work):
    clone = work.path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    done = work.call(["bash", "-ec", blocks("sh", PAGES[:1])[0].values[0]], cwd=clone)
    assert done.returncode == 0, done.stderr
    assert "guarded-run: restarting" in done.stderr
    assert done.stdout.splitlines()[-1].startswith("step 9/9")


@pytest.mark.parametrize("block", blocks("python", [ROOT / "docs/python-api.md"]))
def test_python_examples_run(work, block):
    done = work.call([sys.executable, "-c", block])
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "block", [*blocks("toml"), pytest.param((ROOT / "config/site.toml").read_text(), id="site")]
)
def test_settings_examples_are_accepted(work, block):
    (work.path / "example.toml").write_text(block)
    settings = load_settings(config=str(work.path / "example.toml"))
    # Not by running the guard, which would send the notifications.
    Rulebook.load(settings.rules, settings.progress)
    Relauncher(["true"], settings, LaunchHistory(), work.run_dir)
    assert settings != Settings()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse(page):
    text = page.read_text().replace("\\\n", " ")
    for line in re.findall(r"^\s*(?:\$ |exec |srun )?guarded-run ([^\n\[]*?)(?:$| [|>])", text, re.M):
        words = shlex.split(line, comments=True)
        subcommand = words.pop(0) if words[0] in SUBCOMMANDS else None
        arguments = load(subcommand)[1].parse_args(words)
        assert subcommand or arguments.command[0] == "--", line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
