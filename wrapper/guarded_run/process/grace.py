"""How long a job that is being stopped is waited for."""

from msgspec import Struct


class Grace(Struct, frozen=True, kw_only=True):
    """Seconds after TERM, by what the processes are doing."""

    idle: float
    computing: float
    saving: float  # also the limit on the whole stop
    before: float = 300  # how long TERM is put off for a save under way
    signal: int = 15


FAILED = Grace(idle=0.75, computing=0.75, saving=600)
CANCELLED = Grace(idle=8, computing=30, saving=600, before=30)
AT_ONCE = Grace(idle=0, computing=0, saving=0, signal=9)
