"""Untangles Python tracebacks that many ranks print at once."""

import re
from collections.abc import Hashable
from functools import lru_cache

from msgspec import Struct

from guarded_run.reading.lines import shape_of

_FRAMES_KEPT = 12
_MOST_OPEN = 40_000
_PATIENCE = 100  # lines since a frame, for each open traceback, before those that never ended are dropped
_ENDINGS = rb"(?:Error|Exception|Interrupt|Exit|Failure|Expired|Timeout|Quit|\.error|\.timeout|\.gaierror)"
_EXCEPTION = rb"(?:[a-zA-Z_][\w.<>]{0,200})?" + _ENDINGS + rb"(?: ?\([\w ]{1,60}\))?(?::|\s*$)"
_ANY_CLASS = rb"(?:\w{1,60}\.){0,10}_?[A-Z][a-z]\w{0,80}(?:: |:?\s*$)"
_OUTERMOST = (b", in <module>", b"_run_module_as_main", b", in spawn_main")
# Housekeeping that fails in healthy jobs: multiprocessing's clean-up, and W&B's status threads.
_HOUSEKEEPING = rb"in _run_finalizers|/resource_tracker\.py.*in main|wandb_run\.py.*in check_\w+"


class Traceback(Struct, gc=False):
    frames: list[bytes] = []  # the innermost ones
    own_frame: bytes = b""  # the innermost one outside installed packages
    from_top: bool = False  # it starts at the main module, so nothing caught the error
    ignored: bool = False  # the interpreter said that it goes on
    chained: bool = False  # raised while the speaker's last error was being handled
    lead: bytes = b""  # the shape of what stands before its header, which may be an unknown prefix
    waiting: int = 0  # headers without an error yet: ranks that have no prefix share one entry
    indented: bool = False  # the last line was a frame or its code


@lru_cache(maxsize=2048)
def _shared(frame: bytes) -> bytes:
    """Thousands of ranks print the same frames, and need only one copy."""
    return frame


@lru_cache(maxsize=2048)
def _is_own(frame: bytes) -> bool:
    return not re.search(rb'-packages/|/lib/python|"<|/bin/', frame)


def names_exception(message: bytes) -> bool:
    return re.match(_EXCEPTION, message) is not None


class Tracebacks:
    def __init__(self) -> None:
        self.open: dict[Hashable, Traceback] = {}
        self._announced: dict[Hashable, str] = {}
        self._lines_left = 0

    def announce(self, who: Hashable, how: str) -> None:
        """The speaker's next traceback is "ignored", "chained" or "uncaught"."""
        if len(self._announced) >= _MOST_OPEN:
            self._announced.clear()
        self._announced[who] = how

    def begin(self, who: Hashable, header: bytes) -> None:
        lead = header[: max(0, header.find(b"Traceback (most", 0, 300))].rstrip(b" +")
        how = "ignored" if b"WARN" in lead else self._announced.pop(who, "")
        if len(self.open) < _MOST_OPEN:
            traceback = self.open.setdefault(
                who, Traceback(ignored=how == "ignored", chained=how == "chained")
            )
            traceback.ignored &= how == "ignored"
            traceback.from_top |= how == "uncaught"
            traceback.waiting += 1
            traceback.lead = shape_of(lead)
            self._lines_left = _PATIENCE * len(self.open)

    def follow(self, who: Hashable, message: bytes) -> Traceback | None:
        """Takes any line while tracebacks are open. Returns the one that this line ends."""
        if not message:
            return None
        traceback = self.open.get(who)
        self._lines_left -= 1
        if self._lines_left < 0:
            self.open.clear()
        if traceback is None:
            return None
        if traceback.lead and shape_of(message).startswith(traceback.lead):
            message = message[len(traceback.lead) :].removeprefix(b" ")
        text = message.lstrip(b" \t|")
        if text.startswith(b'File "'):
            _add_frame(traceback, _shared(text[:1000].rstrip()))
            self._lines_left = _PATIENCE * len(self.open)
            return None
        indented = message.startswith(b"  ") and not message.lstrip().startswith(b"| ")
        was_indented, traceback.indented = traceback.indented, indented
        if indented and (was_indented or not traceback.frames) and b": " not in text:
            return None
        if not names_exception(text) and (indented or not was_indented or not re.match(_ANY_CLASS, text)):
            return None
        traceback.waiting -= 1
        if traceback.waiting <= 0:
            self.open.pop(who, None)
        return traceback


def _add_frame(traceback: Traceback, frame: bytes) -> None:
    traceback.indented = True
    if not traceback.frames or traceback.waiting > 1:
        traceback.from_top |= any(sign in frame for sign in _OUTERMOST) or frame.endswith(b", in")
    if len(traceback.frames) < 3 and not traceback.from_top and traceback.waiting == 1:
        traceback.ignored |= re.search(_HOUSEKEEPING, frame) is not None
    if _is_own(frame):
        traceback.own_frame = frame
    traceback.frames.append(frame)
    if len(traceback.frames) > _FRAMES_KEPT:
        del traceback.frames[0]
