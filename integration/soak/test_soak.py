"""A slice of the soak."""

import sys

from integration.soak.scenarios import draw
from tests.support import ROOT

FOUND_A_FAULT_ONCE = [134, 147]


def test_a_slice_of_the_soak_finds_nothing(work):
    seeds = map(str, [*range(10), *FOUND_A_FAULT_ONCE])
    soak = [sys.executable, "-m", "integration.soak", "--runs=1", "--workers=12", "--seed", *seeds]
    done = work.call(soak, cwd=ROOT, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "12 runs" in done.stdout


def test_a_seed_decides_its_scenario():
    assert draw(5) == draw(5) != draw(6)
