import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.probing.sources import Source


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("while True: pass", "waiting"),
        ("while not lock.acquire(blocking=False): continue", "waiting"),
        ("while time.time() < began + 60: time.sleep(1)", "advancing"),
        ("while not os.path.exists(p): print('waiting'); time.sleep(1)", "waiting"),
        ("def ready(): return flag.is_set()\nwhile not ready(): pass", "waiting"),
        ("def ready(): return solve()\nwhile not ready(): pass", None),
        ("def get(): return solve()\nwhile True: get()", None),
        ("while time.time() < end:\n if (folder / 'go').exists(): break", "waiting"),
        ("while not all(exists(f'{n}') for n in range(world)): sleep(1)", "waiting"),
        ("while open(flag).read() != 'go': pass", "waiting"),
        ("while file.read(1 << 20): pass", None),
        ("while solver.step(): pass", None),
        ("while True: c = a @ b", None),
        ("while time.time() < end: model(x)", "advancing"),
        ("for part in parts: time.sleep(1)", "advancing"),
        ("while n < 60: n += 1; time.sleep(1)", "advancing"),
        ("def save():\n for part in parts: time.sleep(1)", None),  # its locals show
        ("for step in steps:\n while True: time.sleep(1)", "waiting"),
    ],
)
def test_the_innermost_loop_is_judged(code, kind):
    assert Source(code.encode()).loop_around(code.count("\n") + 1).kind == kind


@given(st.binary(max_size=40), st.integers(-1, 5))
def test_what_is_no_python_has_no_loop(text, line):
    assert Source(b"while ) " + text).loop_around(line) is None
    assert "\n" not in Source(text).line(line)
