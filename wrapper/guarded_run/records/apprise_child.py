"""Talks to Apprise, in a process of its own: it is as large as the guard, and may hang or log an address.

Reads a JSON object with `addresses` on stdin. With `message` it sends; without, it only checks them.
"""

import json
import logging
import re
import sys
from typing import Any

_TYPES = {"finished": "success", "gave-up": "failure", "requeue": "info"}
_MENTION = r"@(?=(?:everyone|here|channel|all|room)\b)|<(?=[@!#])"


def _without_mentions(text: str) -> str:
    """A job's text must not ring a whole chat room: a zero-width space breaks each mention."""
    return re.sub(_MENTION, "\\g<0>\u200b", text)


def _problems(addresses: list[str], message: dict[str, Any] | None) -> list[str]:
    import apprise

    problems = []
    for position, address in enumerate(addresses, 1):
        scheme = re.match(r"\w{1,20}://", address)
        name = f"address {position} ({scheme[0] if scheme else 'no scheme://'}...)"
        services = apprise.Apprise()
        if not services.add(address):
            problems.append(f"{name} is not valid for Apprise")
        elif message and not services.notify(
            title=_without_mentions(message["title"]),
            body=_without_mentions(f"{message['body']}\nRun folder: {message['run_dir']}"),
            notify_type=apprise.NotifyType(_TYPES.get(message["kind"], "warning")),
            body_format=apprise.NotifyFormat.TEXT,
        ):
            problems.append(f"{name} was not reached, or refused it")
    return problems


if __name__ == "__main__":
    logging.disable()
    request = json.load(sys.stdin)
    sys.exit("; ".join(_problems(request["addresses"], request.get("message"))) or 0)
