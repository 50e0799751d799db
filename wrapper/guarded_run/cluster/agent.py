"""Runs once on each node, beside a job whose only guard is elsewhere. It needs neither stdin nor stdout."""

import signal
import sys
import time
from pathlib import Path

from guarded_run.cluster.exchange import Exchange, Pace
from guarded_run.cluster.member import Member
from guarded_run.cluster.messages import Report
from guarded_run.cluster.roles import node_name
from guarded_run.cluster.this_node import ThisNode
from guarded_run.process.tree import TAG_VARIABLE


def main(run_dir: str, folder: str, prefix: str, nodes: str, guards_node: str) -> None:
    # What the scheduler sends to every step is meant for the job, and the guard needs us most just then.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    host, exchange, pace = node_name(), Exchange(Path(folder)), Pace(int(nodes))
    exchange.refresh()
    try:
        exchange.claim(prefix + host)
    except FileExistsError:  # some launchers start one for each CPU
        return
    except OSError as error:
        sys.exit(f"{host} cannot write to the run folder: {error.strerror}")

    member = Member(exchange, prefix + host, pace, Path(run_dir))
    if host == guards_node:
        member.tell(Report(host=host, left=True))
        return
    tag, node = None, None
    while not member.head_is_lost:
        if orders := member.listen():
            if orders.start is None or orders.members > prefix:  # the run is over, or we have successors
                return
            if node is None or tag != orders.start.variables[TAG_VARIABLE]:
                node = ThisNode(tag := orders.start.variables[TAG_VARIABLE])
            member.obey(orders, node)
        member.tell(Report(host=host, answers=member.answers()))
        time.sleep(pace.look)


if __name__ == "__main__":
    main(*sys.argv[1:])
