"""The guard as a child of a Python program: `python -m guarded_run.supervisor.embedded FD`.

The request and the answer are a line of JSON each on that socket, which keeps secrets off the command line.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading

import msgspec

from guarded_run.errors import EXIT_USAGE, UsageError
from guarded_run.process.signals import Received
from guarded_run.settings_sources import load_settings
from guarded_run.supervisor.startup import guard, take_over_process


def main(fd: int) -> int:
    signals = take_over_process()
    os.set_inheritable(fd, False)
    channel = socket.socket(fileno=fd)
    request = json.loads(channel.makefile("rb").readline())

    def end_with_parent() -> None:
        with contextlib.suppress(OSError):
            channel.recv(1)
        signals.deliver(Received(signal.SIGHUP))

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        summary = guard(request["command"], load_settings(request["settings"], request["config"]), signals)
        answer, exit_code = msgspec.json.encode(summary), summary.exit_code or 0
    except UsageError as error:
        answer, exit_code = json.dumps(str(error)).encode(), EXIT_USAGE
    with contextlib.suppress(OSError):
        channel.sendall(answer + b"\n")
    return exit_code


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
