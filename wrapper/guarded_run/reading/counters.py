"""Reads the counter in one line: a bar, "step 12", "[3/40]", an epoch, or a loss alone."""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property, lru_cache

from msgspec import Struct

from guarded_run.reading.origins import split_prefix
from guarded_run.reading.patterns import Pattern, PatternSet


class Kind(IntEnum):
    """From EPOCH on, a counter may be the training step; the higher, the better its claim."""

    CHORE = 0  # loading shards, mapping a dataset
    EVALUATION = 1
    LOSS = 2  # no number but a loss that changes
    EPOCH = 3
    PLAIN = 4  # nothing says what it counts
    STEP = 5
    STEP_WITH_LOSS = 6
    GLOBAL_STEP = 7
    CUSTOM = 8


class Reading(Struct, kw_only=True):
    kind: Kind
    name: bytes  # with the total, it tells this counter from others
    value: int | None = None
    total: int | None = None
    epoch: int | None = None
    loss: float | None = None
    rate: float | None = None
    is_bar: bool = False
    is_sure: bool = True  # else it may be a setting, as "step: 5" is, and counts once it moves
    anchor: bytes = b""  # text that each of this counter's lines holds


_LONGEST = 1500
_GATE = (
    r"(?i)(?:step|iter|iteration|batch|update|epoch|episode|round|\bit|\bep)s?(?:_num|_idx|_id)?[\"'\]) :=#\[(|]*\d",
    r"\d ?(?:/| of ) *\d|\d%\||\d\w* \[\d\d:\d\d",
    r"(?i)loss[\w/]*[\"' :=(\[|]+(?:tensor\()?-?(?:\d|nan|inf)",
    r":::MLLOG",
)
_INTEGER = rb"\d{1,3}(?:,\d{3}){1,4}(?![\d,]*\.\d)|\d{1,15}"
_COUNT = rb"(?P<value>" + _INTEGER + rb")(?![\d%]|\.\d|e[-+]\d)"
_TOTAL = rb"(?: {0,3}(?:/|of) {0,12}(?P<total>" + _INTEGER + rb"))?"
_JOIN = rb"[\"'\]) \t:=#\[(|]{0,16}"
_EVALUATION = (
    rb"(?<![a-z])(?:eval|val(?![a-z])|valid|test|predict|infer|sanity|generat|sampling|rollout|scoring|decod)"
)
_CHORE = (
    rb"load|shard|fetch|(?<![a-z])map|filter|token[iy]|extract|pars|resolv|cach|scan|convert|sav|writ|read"
    rb"|copy|build|compil|captur|skip|prepar|process|index|pack|split|format|applying|truncat|\.[a-z]{2,11}:|files"
    rb"|warm|tun[ei]|install|quantiz|calibrat|finding|member|channel|embedding|encod"
)


class _Patterns:
    """Compiled on first use: most jobs need only a few."""

    _SOURCES = {  # noqa: RUF012
        "tqdm": rb"\d%\|[^|]{0,600}\| {0,4}(?P<value>[\d.]{1,15})(?P<unit>[kMGT]?)/(?P<total>[\d.]{1,15})",
        "open_tqdm": rb"(?<![\w./])(?P<value>\d{1,15})(?:/\?|[a-zA-Z]{2,10}) \[\d[\d:]{4,9}[,<]",
        "rich": rb"(?:\xe2[\x94\x95].|[-=>.]{10}\]?) {1,9}(?:\d+% +)?(?P<value>\d{1,15})/(?P<total>\d{1,15}|--|\?)",
        "keras": rb"^ {0,9}(?P<value>\d{1,15})/(?P<total>\d{1,15}|Unknown) (?:\[[=>.]{5}|\xe2\x94|- \d|\d+s )",
        "rate": rb"(?<![\d.])(\d{1,9}(?:\.\d{1,9})?) ?(?:(?:it|step|batch)s?/s|(s)/(?:it|step|batch))",
        "keyword": rb"(?<![a-z])(?P<name>(?:global|train(?:ing)?|optim(?:izer)?)[_ /]?(?:step|iter(?:ation)?)s?"
        rb"|num_updates|total_timesteps|steps?|iter(?:ation)?s?|it|batch|updates?|episode|round)(?:_num|_idx|_id)?"
        + _JOIN
        + _COUNT
        + _TOTAL,
        "setting": rb"(?:(?<![a-z])(?:total|max|min|num|of|warm_?up|every|per|accum\w*|sav(?:e|ing)|log(?:ging)?|decay|start"
        rb"|stop|end|last|first|initial|micro|mini|global|resume|from|after|until|time|optimization)[ _-]|[a-z]{2}[_.-]|--|/|\()$",
        "epoch": rb"(?<![a-z_-])(?:epoch|ep)(?:_num|\((?:train|val|test)\))?"
        + _JOIN
        + rb"(?P<value>\d{1,9})(?![\d]|e-)"
        + _TOTAL,
        "fraction": rb"(?<![\w/.:=-])(?P<value>\d{1,12}) ?(?:/| of ) {0,12}(?P<total>\d{1,12})"
        rb"(?![\d/%]|\.\d|[ -]\d\d:\d\d:| ?[kmgt]i?b|[a-z])",
        "outer": rb"(?:\[ {0,4}|train: {1,4})(\d{1,6})(?:/\d{1,6})?\]?,? {0,3}\[ *$",
        "loss": rb"loss(?!_?scal|_?weight|_?coef)[\w/]{0,20}[\"' :=(\[|]{1,12}(?:tensor\()?"
        rb"(-?(?:\d{1,12}\.\d{0,20}(?:e[-+]?\d{1,3})?|\d{1,12}(?:e[-+]?\d{1,3})?(?![\d/:])|nan\b|inf\b))",
        "metric": rb"loss|(?<![a-z])(?:lr|acc|ppl|reward|grad|nll|mse|bpb|mfu|learning.rate)|accuracy",
        "evaluation": _EVALUATION,
        "training": rb"(?<![a-z])(?:train|epoch|steps?\b|iter|fine.?tun|optimi[sz])",
        "chore": _CHORE,
        "idle": rb"heart.?beat|keep.?alive|\balive|retr(?:y|ies|ied)|attempt|\btr(?:y|ial)\b|waiting|\bpoll|watchdog"
        rb"|telemetry|uptime|reconnect|\bping|\btick|\bstill\b|sleeping|health|monitor|no progress|stalled|stuck",
        "gauge": rb"util|temp|power|\bcpu|\brss|\bmem|\bdisk|\bfan\b|\bgpu|queue|clients|joined|ready|\brank|worker|node",
        "not_a_counter": rb"nccl (?:info|warn)|error[: ]|warning:|file \"|namespace\(|\.\.\.\.\.\.\.+ \S+$|stepid|slurmstepd"
        rb"|srun:|(?:sav|load|resum|restor)(?:ing|ed?)\b.{0,60}(?:checkpoint|ckpt|model|state|from|at )|will |overflow"
        rb"|checkpoint.{0,40}(?:saved|loaded|step)|^wandb:|http|continuing training",
        "statement": rb"(?:\W{0,3}rank.\d{1,7}\W{1,3})?(?:global_|eval )?step[ =]\d+(?: |$)",
        "listed": rb"[ \t]{2}|.{0,200}[=:] ?[\[(]\d+, |.{0,60},$",
        "heading": rb"^[\]):. -]{1,4}[a-z]{3,}[a-z ,.'-]*$",
        "mllog": rb'"(step_num|step|samples_count|epoch_num|first_epoch_num)": (\d{1,15})',
        "word": rb"[a-z]{2,}",
    }

    def __getattr__(self, name: str) -> re.Pattern[bytes]:
        compiled = self.__dict__[name] = re.compile(self._SOURCES[name])
        return compiled


_P = _Patterns()


def _integer(digits: bytes | str | None) -> int | None:
    try:
        return int(float(digits.replace(b",", b"") if isinstance(digits, bytes) else digits or ""))
    except (ValueError, OverflowError):
        return None


def _float(text: bytes | str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


class CounterReader:
    def __init__(self, custom: Sequence[Pattern]) -> None:
        self._custom = custom

    @cached_property
    def _gate(self) -> PatternSet:
        return PatternSet([*_GATE, *(pattern.text for pattern in self._custom)], 8 << 20)

    def may_count(self, text: bytes) -> bool:
        return bool(self._gate.matching(text))

    def read(self, line: bytes) -> Reading | None:
        for pattern in self._custom:
            if pattern.occurs_in(line):
                return _custom(pattern, line)
        if len(line) > _LONGEST:
            # Bars whose carriage returns were lost run together, and the last one is the newest.
            line = line[-_LONGEST:] if line.count(b"%|") > 1 else line[:_LONGEST]
        message = split_prefix(line)[1]
        return _bar(message) or _sentence(message.lower(), message)


def _custom(pattern: Pattern, line: bytes) -> Reading:
    groups = {name: text.replace(",", "")[:30] for name, text in pattern.groups(line).items()}
    step = _integer(groups.get("step") or groups.get("1"))
    return Reading(
        kind=Kind.LOSS if step is None else Kind.CUSTOM,
        name=b"custom",
        value=step,
        total=_integer(groups.get("total")),
        loss=_float(groups.get("loss", "")),
    )


def _loss(text: bytes) -> float | None:
    found = _P.loss.search(text) if b"loss" in text else None
    if not found or _P.evaluation.search(text, max(0, found.start() - 12), found.start()):
        return None
    return _float(found[1])


def _last(pattern: re.Pattern[bytes], text: bytes) -> tuple[re.Match[bytes] | None, int]:
    """The last match, and where the one before it ended."""
    last, before = None, 0
    for found in pattern.finditer(text):
        last, before = found, last.end() if last else 0
    return last, before


def _bar(message: bytes) -> Reading | None:
    found, start = None, 0
    if b"%|" in message:
        found, start = _last(_P.tqdm, message)
    if not found and b" [" in message:
        found, start = _last(_P.open_tqdm, message)
    if not found and b"/" in message:
        found = _P.keras.match(message) or (_P.rich.search(message) if b"\xe2" in message else None)
    if not found:
        return None
    groups = found.groupdict()
    if start:
        start = message.find(b"]", start, found.start()) + 1 or start
    label, rest = message[start : found.start()][-120:].lower(), message[found.end() :].lower()
    rest = rest[: rest.find(b"]") + 1 or None] if found.re is not _P.keras else rest
    loss = _loss(rest) if b"loss" in rest else _loss(label)
    kind, name = _bar_kind(re.sub(rb"[\d.]+", b"", label), loss is not None)
    if groups.get("unit") or b"b/s" in rest or b"examples/s" in rest:
        kind = Kind.CHORE
    epoch = _P.epoch.search(label)
    rate = _P.rate.search(rest)
    speed = float(rate[1]) if rate else 0.0
    total = _integer(groups.get("total"))
    return Reading(
        kind=kind,
        name=name,
        value=int((_float(groups["value"]) or 0) * 1000 ** b" kMGT".find(groups.get("unit") or b" ")),
        total=total,
        epoch=int(epoch["value"]) if epoch and label[epoch.end("value") - 1 :][:1] != b":" else None,
        loss=loss,
        rate=(1 / speed if rate[2] else speed) if rate and speed else None,
        is_bar=True,
        anchor=b"/%d" % total if total else b"",
    )


@lru_cache(maxsize=256)
def _bar_kind(label: bytes, has_loss: bool) -> tuple[Kind, bytes]:
    name = b" ".join(_P.word.findall(label)[:2])
    if _P.evaluation.search(label) and not re.search(rb"train.*(?:val|test)|loss.*(?:val|test)", label):
        return (Kind.CHORE if b"split" in label else Kind.EVALUATION), name
    if re.fullmatch(rb"\W*epochs?:\W*", label):
        return Kind.EPOCH, name
    if has_loss:
        return Kind.STEP_WITH_LOSS, name
    if _P.idle.search(label) or (_P.chore.search(label) and not re.search(rb"fine.?tun|epoch", label)):
        return Kind.CHORE, name
    if _P.training.search(label):
        return Kind.STEP, name
    return (Kind.CHORE if name else Kind.PLAIN), name


def _sentence(text: bytes, original: bytes) -> Reading | None:
    if b":::mllog" in text:
        return _mlperf(text)
    loss = _loss(text)
    if loss is None and (_P.idle.search(text) or _P.not_a_counter.search(text)):
        return None
    if loss is not None and re.search(rb"heart.?beat|namespace\(|error:", text):
        return None
    epoch = _P.epoch.search(text) if b"ep" in text else None
    found = _keyword(text) or _fraction(text, epoch)
    if not found:
        return _without_step(text, epoch, loss)
    before, after = text[: found.start()], text[found.end() :]
    name = found.groupdict().get("name") or b""
    has_metric = loss is not None or bool(_P.metric.search(text))
    total = _integer(found["total"])
    if _is_evaluation(before):
        kind = Kind.EVALUATION
    elif not has_metric and ((_P.heading.match(after) and total) or _P.chore.search(before[-30:])):
        kind = Kind.CHORE
    elif name.startswith((b"global", b"num_updates", b"total_")):
        kind = Kind.GLOBAL_STEP
    elif loss is not None:
        kind = Kind.STEP_WITH_LOSS
    elif loss is None and _is_evaluation(after):
        kind = Kind.EVALUATION
    elif name in (b"it", b"round", b"update", b"updates", b"batch") and not (has_metric or total or epoch):
        kind = Kind.CHORE
    elif name or has_metric or epoch:
        kind = Kind.STEP
    else:
        kind = Kind.CHORE
    if kind is Kind.CHORE and _P.gauge.search(text):
        return None
    is_sure = loss is not None or total is not None or bool(_P.statement.match(text))
    if not is_sure and _P.listed.match(text):
        return None
    outer = None if name or epoch else _P.outer.search(before[-40:])
    if not name and kind <= Kind.EVALUATION:
        name = b" ".join(_P.word.findall(before[-40:])[-2:])
    return Reading(
        kind=kind,
        name=name,
        value=_integer(found["value"]),
        total=total,
        epoch=int(epoch["value"]) if epoch else int(outer[1]) if outer else None,
        loss=loss,
        is_sure=is_sure,
        anchor=original[found.start() : found.start("value")].rstrip()
        or original[found.end("value") : found.end()],
    )


def _is_evaluation(text: bytes) -> bool:
    """The nearer of the two words decides: "(val.py) Train:" is training, and "train.py Test:" is not."""
    last = _last(_P.evaluation, text)[0]
    return (
        bool(last)
        and last is not None
        and not re.search(rb"(?<![a-z])train|^\w*\.py|^\w*/", text[last.end() :])
    )


def _keyword(text: bytes) -> re.Match[bytes] | None:
    best = None
    for found in _P.keyword.finditer(text):
        start, name = found.start(), found["name"]
        if name.startswith((b"global", b"num_updates", b"total_")):
            return found
        lead = text[max(0, start - 14) : start]
        is_setting = _P.setting.search(lead) and not re.search(
            rb"(?:val|test|eval|cur|current)_$|\d/$|\d\)? *\($", lead
        )
        if not is_setting and (
            best is None or (best["name"] in (b"batch", b"it") and name.startswith(b"step"))
        ):
            best = found
    return best


def _fraction(text: bytes, epoch: re.Match[bytes] | None) -> re.Match[bytes] | None:
    """Of "[3/10][20/50]" the second, which moves faster."""
    best = None
    for found in _P.fraction.finditer(text):
        if int(found["value"]) > int(found["total"]) or (epoch and epoch.start("value") == found.start()):
            continue
        if best and text[best.end() : found.start()].strip(b" ") != b"][":
            break
        best = found
    return best


def _without_step(text: bytes, epoch: re.Match[bytes] | None, loss: float | None) -> Reading | None:
    if epoch and not text.lstrip().startswith(b"{'") and not _P.setting.search(text[: epoch.start()][-14:]):
        kind = Kind.EVALUATION if _is_evaluation(text[: epoch.start()]) else Kind.EPOCH
        return Reading(
            kind=kind, is_sure=loss is not None or bool(epoch["total"]), name=b"epoch", value=int(epoch["value"]), total=_integer(epoch["total"]), loss=loss
        )
    if loss is None:
        return None
    return Reading(kind=Kind.LOSS, name=b"trainer" if b"'epoch':" in text else b"loss", loss=loss)


def _mlperf(text: bytes) -> Reading | None:
    counts = dict(_P.mllog.findall(text))
    name = next(
        (key for key in (b"step_num", b"step", b"samples_count", b"epoch_num") if key in counts), None
    )
    if name is None:
        return None
    kind = Kind.STEP_WITH_LOSS if name.startswith(b"step") else Kind.EPOCH
    if re.search(rb'"(?:key": "(?:eval_st|block_)|validation_)', text):
        kind = Kind.EVALUATION
    found = re.search(rb'"train_loss"(?:, "value")?: ([^,}]{1,30})', text)
    return Reading(kind=kind, name=name, value=int(counts[name]), loss=_float(found[1]) if found else None)
