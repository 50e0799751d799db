"""Runs at the start of each Python process of a guarded job, in the job's own interpreter.

It lets the guard read stacks where Yama forbids that, notes Lightning's steps and a clean end, and hands
over to the `sitecustomize` that it stands in front of. Python 2 must be able to run it: no annotations.
"""
# mypy: ignore-errors
# ruff: noqa: UP031

import os
import sys
import time

_PR_SET_PTRACER = 0x59616D61
_ANY_PROCESS = -1  # of the same user
_LIGHTNING_BAR = ".callbacks.progress.rich_progress"
_NOTES_A_SECOND, _NOTES_IN_A_BURST, _LARGEST_FILE = 5, 1000, 1 << 20


def _allow_stack_reads():
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope:
            if scope.read().strip() != b"1":
                return
        import ctypes

        prctl = ctypes.CDLL(None).prctl
    except (EnvironmentError, ImportError, AttributeError):  # noqa: UP024
        return
    pid, _, host = os.environ.get("GUARDED_RUN_PROBER", "").partition("@")
    # On another node the reader is started by the scheduler, and has no ancestor that we could name.
    reader = int(pid) if pid.isdigit() and host == os.uname()[1] else _ANY_PROCESS

    def allow():
        prctl(_PR_SET_PTRACER, ctypes.c_long(reader), 0, 0, 0)

    allow()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=allow)


def _mark_a_clean_end():
    """A traceback that was caught and printed looks just like a fatal one. Only the interpreter knows."""
    import threading

    join_threads, create = threading._shutdown, os.memfd_create

    def _shutdown():
        if not hasattr(sys, "last_value"):
            try:  # noqa: SIM105  contextlib would slow every start
                create("guarded-run-clean-end")  # the guard sees it among the open files
            except OSError:
                pass
        join_threads()

    threading._shutdown = _shutdown


class _Notes:
    """Lightning's bar prints nothing to a pipe. Making it print would change the job's output."""

    def __init__(self, path):
        self._path = path
        self._used_until = 0.0
        self._batches = 0

    def watch(self, bar, stage):
        name = "on_%s_batch_end" % stage
        original = getattr(bar, name)

        def hook(callback, trainer, *arguments, **keywords):
            if trainer.is_global_zero:
                self._note(trainer, stage)
            return original(callback, trainer, *arguments, **keywords)

        hook.__wrapped__ = original
        setattr(bar, name, hook)

    def _note(self, trainer, stage):
        now = time.monotonic()
        self._batches += stage != "train"
        if self._used_until > now:
            return
        self._used_until = (
            max(self._used_until, now - _NOTES_IN_A_BURST / _NOTES_A_SECOND) + 1 / _NOTES_A_SECOND
        )
        if stage == "train":
            total = "/%d" % trainer.max_steps if (trainer.max_steps or 0) > 0 else ""
            line = "global_step %d%s\n" % (trainer.global_step, total)
        else:
            line = "eval step %d\n" % self._batches
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "a") as file:
                if file.tell() > _LARGEST_FILE:
                    file.truncate(0)
                file.write(line)
        except OSError:
            pass


class _LightningFinder:
    """Finds nothing itself: it only learns when the bar's module has been loaded."""

    def find_spec(self, name, path=None, target=None):
        if not name.endswith(_LIGHTNING_BAR) or "GUARDED_RUN_DIR" not in os.environ:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_watch(module):
                load(module)
                notes = _Notes(os.path.join(os.environ["GUARDED_RUN_DIR"], "progress.log"))
                for stage in ("train", "validation", "test", "predict"):
                    if hasattr(getattr(module, "RichProgressBar", None), "on_%s_batch_end" % stage):
                        notes.watch(module.RichProgressBar, stage)

            spec.loader.exec_module = load_and_watch
        return spec


def _hand_over():
    """If there is no other, `site` swallows the ImportError, as it would have without us."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    sys.modules["_guarded_run_shim"] = sys.modules.pop("sitecustomize")
    import sitecustomize  # noqa: F401


if __name__ == "sitecustomize":
    _allow_stack_reads()
    if sys.version_info >= (3, 6):  # noqa: UP036
        sys.meta_path.insert(0, _LightningFinder())
    if hasattr(os, "memfd_create"):
        _mark_a_clean_end()
    _hand_over()
