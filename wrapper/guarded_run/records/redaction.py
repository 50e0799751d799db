"""Keeps secrets, and text that a terminal would act on, out of what the guard writes or sends."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec

MASK = "[redacted]"
_SHORTEST_KNOWN_SECRET = 6  # masking every "1" or "true" would ruin the records

# A name ends in one of these words. "tokenizer", "max_tokens" and "eos_token" are not secrets.
_SECRET_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|pwd"
    r"|(?-i:_KEY|_PAT)|(?:api|access|secret|private|auth|account|wandb|license|storage|encryption|hub|openai)[-_.]?key)"
    r"(?:[-_]?(?:id|value|base))?"
)
_HARMLESS_NAME = (
    r"(?i)(?:^|[-_.])(?:[be]o[sdt]|pad|unk|sep|cls|mask|stop|start|end|special|image|video|audio|per|next|new"
    r"|last|first|placeholder|modifier|initializer|instance|class|max|num|unexpected)[-_]?token(?:[-_]?id)?$"
    r"|^(?:old|--)?pwd$|token[-_]?id$"
)
_VALUE = r"""(?P<value>"[^"\n]+"|'[^'\n]+'|[^\s"',;&|)}\]]+)"""
_NAMED = (
    rf"""(?i)(?P<name>[\w.-]*{_SECRET_NAME})\\?["']?(?:[ \t]*[=:][ \t]*|[ \t]*\.{{3,}} )\\?{_VALUE}""",
    rf"""(?i)(?:^|[^\w.-])(?P<name>-[\w.-]*{_SECRET_NAME})(?:["'], *|[ \t]+){_VALUE}""",
)
_SHAPES = (
    r"(?P<value>hf_[A-Za-z0-9]{20,}|hf_[A-Z0-9_]{16,}|api_org_\w{20,}|gh[pousr]_[A-Za-z0-9]{20,}"
    r"|github_pat_\w{20,}|glpat-[\w-]{16,}|xox[a-z]-[\w-]{10,}|AIza[\w-]{30,}|nvapi-[\w-]{20,}"
    r"|wandb_v1_\w{20,}|ya29\.[\w-]{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|dapi[0-9a-f]{32}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|sk-(?:proj|ant)-[\w-]{20,}|\b(?:sk-[\w-]{20,}|pypi-[\w-]{30,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|$))"
)
_IN_CONTEXT = (
    r"://[^\s/:@]*:(?P<value>[^\s/]+)@",
    r"(?i)\bbearer[ \t]+(?P<value>[\w.~+/=-]{8,})",
    r"""(?i)(?:\bauthorization["']?[:=][ \t]*["']?(?:basic|token)[ \t]+"""
    r"|[?&](?:sig|(?:x-amz-)?signature|key)="
    r"|\bwandb[ \t]+login[ \t]+(?:--relogin[ \t]+)?|hooks\.slack\.com/services/|/api/webhooks/)"
    r"""(?P<value>[^\s"'&]+)""",
)
# Text with none of these cannot match above, which spares most strings the patterns and their compilation.
_HINTS = re.compile(
    "token|secret|pass|credential|pwd|key|_pat|://|bearer|authorization|login|sig|hf_|api|gh[pousr]_|glpat"
    "|sk-|xox|akia|asia|aiza|wandb_v1|pypi-|ya29|eyj|hooks"
)
_NOT_A_SECRET = frozenset({"true", "false", "none", "null", "0", "1", ""})


def is_secret_name(name: str) -> bool:
    """Whether the value of an option or variable with this name is a secret."""
    return (
        _may_hold_secret(name)
        and re.search(rf"(?i){_SECRET_NAME}$", name[-100:]) is not None
        and re.search(_HARMLESS_NAME, name[-100:]) is None
    )


def _may_hold_secret(text: str) -> bool:
    return _HINTS.search(text.lower()) is not None


def _is_secret_value(value: str) -> bool:
    return value.lower() not in _NOT_A_SECRET and not re.match(r"\$|--\w|\[redacted", value)


@cache
def _patterns() -> list[Any]:
    import re2  # linear time on any text

    return [re2.compile(pattern.encode()) for pattern in (_SHAPES, *_IN_CONTEXT, *_NAMED)]


def _secret_spans(text: str) -> Iterable[tuple[int, int]]:
    if not _may_hold_secret(text):
        return
    same_offsets = text.encode("ascii", "replace")
    for pattern in _patterns():
        for match in pattern.finditer(same_offsets):
            *name, _ = match.groups()
            start, end = match.span(len(name) + 1)
            if text[start] in "\"'":
                start, end = start + 1, end - 1
            if _is_secret_value(text[start:end]) and all(is_secret_name(word.decode()) for word in name):
                yield start, end


class Redactor:
    """Masks what looks like a secret, and every later mention of one in the command or the environment."""

    def __init__(
        self, argv: Sequence[str] = (), environ: Mapping[str, str] | None = None, known: Iterable[str] = ()
    ) -> None:
        values = {*known, *(word[start:end] for word in argv for start, end in _secret_spans(word))}
        values.update(value for name, value in pairwise(argv) if _names_secret(name, value))
        values.update(value for name, value in (environ or {}).items() if is_secret_name(name))
        worth_masking = (v for v in values if len(v) >= _SHORTEST_KNOWN_SECRET and _is_secret_value(v))
        self._known = sorted(worth_masking, key=len, reverse=True)

    def text(self, text: str) -> str:
        """Also inert: a colour code inside a token must not hide it."""
        text = inert(text)
        for secret in self._known:
            text = text.replace(secret, MASK)
        parts, position = [], 0
        for start, end in sorted(_secret_spans(text)):
            if start >= position:
                parts += [text[position:start], MASK]
            position = max(position, end)
        return "".join(parts) + text[position:]

    def command(self, argv: Sequence[str]) -> list[str]:
        return [
            MASK if _names_secret(before, word) else self.text(word) for before, word in pairwise(["", *argv])
        ]

    def data(self, value: object) -> Any:
        """`value` as JSON types, with every string redacted and valid as UTF-8."""
        return self._walk(msgspec.to_builtins(value, enc_hook=str))

    def _walk(self, value: object) -> object:
        if isinstance(value, str):
            return self.text(_encodable(value))
        if isinstance(value, dict):
            return {key: self._walk(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            if all(isinstance(item, str) for item in value):
                return self.command([_encodable(item) for item in value])
            return [self._walk(item) for item in value]
        return value


def _names_secret(name: str, value: str) -> bool:
    is_option = name.startswith("-") and "=" not in name and " " not in name
    return is_option and not value.startswith("-") and is_secret_name(name) and _is_secret_value(value)


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


@cache
def _controls() -> re.Pattern[str]:
    return re.compile(
        r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"
        r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    )


def inert(text: str) -> str:
    """Without escape sequences and control characters, but for tabs and line feeds."""
    return text if text.isprintable() else _controls().sub("", text)
