"""Finds where the counter is in a line: a bar, "step 12", "[3/40]", an epoch, or a loss alone.

It sees only the line's shape, in which every digit is 0. A job prints few shapes, so each is worked out once.
"""

import re
from enum import IntEnum
from functools import lru_cache

from msgspec import Struct

from guarded_run.reading.lines import shape_of
from guarded_run.reading.origins import split_prefix
from guarded_run.reading.vocabulary import WORDS as W

Found = re.Match[bytes]


class Kind(IntEnum):
    """From EPOCH on, a counter may be the training step; the higher, the better its claim."""

    CHORE = 0  # loading shards, mapping a dataset
    EVALUATION = 1
    LOSS = 2  # no number but a loss or a reward that changes
    EPOCH = 3
    PLAIN = 4  # a bar that does not say what it counts
    STEP = 5
    STEP_WITH_LOSS = 6
    GLOBAL_STEP = 7
    CUSTOM = 8


class Form(Struct, frozen=True, kw_only=True):
    """The slices count from the line's end, which no prefix moves."""

    kind: Kind
    name: bytes  # with the total, it tells this counter from others
    is_bar: bool = False
    is_sure: bool = True  # else it may be a setting, as "step: 5" is, and counts once it moves
    is_fraction: bool = False
    value: slice | None = None
    total: slice | None = None
    epoch: slice | None = None
    loss: slice | None = None
    metric: slice | None = None  # a loss or a reward, where its change is the only sign of progress
    rate: slice | None = None
    rate_is_seconds: bool = False
    anchor: slice | None = None  # text that each of this counter's lines holds


def form_of(line: bytes) -> Form | None:
    return _form_of_shape(shape_of(line))


@lru_cache(maxsize=1024)
def _form_of_shape(shape: bytes) -> Form | None:
    if b"NCCL INFO" in shape and b"%|" not in shape:
        return None
    text = split_prefix(shape)[1].lower()
    return _mlperf(text) if b":::mllog" in text else _bar(text) or _sentence(text)


def _between(text: bytes, start: int, end: int) -> slice:
    return slice(start - len(text), end - len(text) or None)


def _at(found: Found | None, group: str = "value") -> slice | None:
    if found is None or found.groupdict().get(group) is None:
        return None
    return _between(found.string, *found.span(group))


def _loss(text: bytes, start: int = 0, end: int = 1 << 30) -> Found | None:
    """The training loss: the one that is called just that, or else the first of its parts."""
    if b"loss" not in text:
        return None
    losses = [
        found
        for found in W.loss.finditer(text, start, end)
        if not W.evaluation.search(text, max(0, found.start() - 12), found.start())
    ]
    whole = (f for f in losses if not f["part"] and W.whole_loss.search(text[: f.start()][-8:]))
    return next(whole, losses[0] if losses else None)


def _bar(text: bytes) -> Form | None:
    bars = list(W.tqdm.finditer(text)) if b"%|" in text else []
    if not bars and b" [0" in text:
        bars = list(W.open_tqdm.finditer(text))
    if not bars and (other := W.keras.match(text) or (W.rich.search(text) if b"\xe2" in text else None)):
        bars = [other]
    if not bars:
        return None
    found = bars[-1]
    # Bars whose carriage returns were lost run together, and the last one is the newest.
    start = text.find(b"]", bars[-2].end(), found.start()) + 1 or bars[-2].end() if bars[1:] else 0
    start = max(start, found.start() - 120)
    end = len(text) if found.re is W.keras else text.find(b"]", found.end()) + 1 or len(text)
    loss = _loss(text, start, end)
    label = text[start : found.start()]
    kind = _bar_kind(label, loss is not None)
    if found.groupdict().get("unit") or W.data_rate.search(text, found.end(), end):
        kind = Kind.CHORE
    rate = W.rate.search(text, found.end(), end)
    return Form(
        kind=kind,
        name=b" ".join(W.word.findall(label.partition(b":")[0])[:2]),
        is_bar=True,
        value=_at(found),
        total=_at(found, "total"),
        epoch=_at(W.epoch.search(text, start, found.start())),
        loss=_at(loss),
        rate=_at(rate),
        rate_is_seconds=bool(rate and rate["seconds"]),
        anchor=_between(text, found.end("value"), found.end()) if _at(found, "total") else None,
    )


def _bar_kind(label: bytes, has_loss: bool) -> Kind:
    if (found := W.evaluation.search(label)) and not re.search(rb"train|loss", label[: found.start()]):
        return Kind.CHORE if b"split" in label else Kind.EVALUATION
    if re.fullmatch(rb"\W*(?:training )?epochs?\W*", label):
        return Kind.EPOCH
    if has_loss:
        return Kind.STEP_WITH_LOSS
    if W.waiting.search(label) or (W.chore.search(label) and not re.search(rb"fine.?tun|epoch", label)):
        return Kind.CHORE
    if W.training.search(label) or W.measure.search(label):
        return Kind.STEP
    return Kind.CHORE if W.word.search(label) else Kind.PLAIN


def _sentence(text: bytes) -> Form | None:
    loss = _loss(text)
    if W.never_progress.search(text) or (loss is None and W.only_mentions.search(text)):
        return None
    epoch = W.epoch.search(text) if b"ep" in text else None
    found = _keyword(text) or _fraction(text, epoch)
    if not found:
        return _unnamed(text, loss) or _without_step(text, epoch, loss)
    name, before = found.groupdict().get("name") or b"", text[: found.start()]
    kind = _sentence_kind(text, found, name, loss is not None, epoch is not None)
    is_sure = bool(loss or found["total"] or W.statement.match(text))
    if kind is None or (not is_sure and W.listed.match(text)):
        return None
    if not name and not epoch:
        epoch = W.outer_counter.search(text, max(0, found.start() - 40), found.start())
    named_part = (found.start(), found.end("name")) if name else (found.end("value"), found.end())
    return Form(
        kind=kind,
        name=name or (b" ".join(W.word.findall(before[-40:])[-2:]) if kind <= Kind.EVALUATION else b""),
        is_sure=is_sure,
        is_fraction=not name,
        value=_at(found),
        total=_at(found, "total"),
        epoch=_at(epoch),
        loss=_at(loss),
        anchor=_between(text, *named_part),
    )


def _sentence_kind(text: bytes, found: Found, name: bytes, has_loss: bool, has_epoch: bool) -> Kind | None:
    before, after = text[: found.start()], text[found.end() :]
    is_global = name.startswith((b"global", b"num_updates", b"total_"))
    if has_loss:
        return (
            Kind.EVALUATION
            if _is_evaluation(before)
            else Kind.GLOBAL_STEP
            if is_global
            else Kind.STEP_WITH_LOSS
        )
    has_metric = bool(W.metric.search(text))
    is_step = b"step" in name or (name.startswith(b"iter") and bool(found["total"]))
    if W.waiting.search(before) or (not is_step and W.waiting.search(after)):
        return None
    if not is_step and not has_metric and (W.retrying.search(text) or W.gauge.search(text)):
        return None
    if _is_evaluation(before) or _is_evaluation(after[:40]):
        return Kind.EVALUATION
    if not has_metric and ((found["total"] and W.heading.match(after)) or W.chore.search(before[-24:])):
        return Kind.CHORE
    if is_global:
        return Kind.GLOBAL_STEP
    if is_step or has_metric or has_epoch or name.startswith((b"iter", b"episode")):
        return Kind.STEP
    is_bare_batch = name == b"batch" and not W.word.search(before)
    return Kind.STEP if is_bare_batch or W.training.search(before[-24:]) else Kind.CHORE


def _is_evaluation(text: bytes) -> bool:
    """The later word decides: "val: Train:" is training, and "train: Test:" is not."""
    words = list(W.evaluation.finditer(text := W.file_name.sub(b"", text[-100:])))
    return bool(words) and not re.search(rb"(?<![a-z])train", text[words[-1].end() :])


def _keyword(text: bytes) -> Found | None:
    best = None
    for found in W.keyword.finditer(text):
        name, lead = found["name"], text[max(0, found.start() - 14) : found.start()]
        if W.setting.search(lead) and not W.no_setting.search(lead):
            continue
        if name.startswith((b"global", b"num_updates", b"total_")):
            return found
        if best is None or (best["name"] in (b"batch", b"it", b"round") and name.startswith(b"step")):
            best = found
    return best


def _fraction(text: bytes, epoch: Found | None) -> Found | None:
    """Of "[3/10][20/50]" the second, which moves faster."""
    best = None
    for found in W.fraction.finditer(text) if b"/" in text or b" of " in text else ():
        if len(found["value"]) > len(found["total"]) or (epoch and epoch.start("value") == found.start()):
            continue
        if best and text[best.end() : found.start()].strip(b" ") != b"][":
            break
        best = found
    return best


def _unnamed(text: bytes, loss: Found | None) -> Form | None:
    if not (found := W.unnamed.search(text)):
        return None
    loss_at = _at(loss) or _at(found, "loss")
    return Form(kind=Kind.PLAIN, name=b"", is_sure=False, value=_at(found), loss=loss_at)


def _without_step(text: bytes, epoch: Found | None, loss: Found | None) -> Form | None:
    if loss and b"{'" in text and b"'epoch':" in text:
        return Form(kind=Kind.LOSS, name=b"trainer", loss=_at(loss), metric=_at(loss))
    if W.listed.match(text) and not (loss and epoch):
        return None
    if epoch and not W.setting.search(text[: epoch.start()][-14:]) and not W.waiting.search(text):
        return Form(
            kind=Kind.EVALUATION if _is_evaluation(text[: epoch.start()]) else Kind.EPOCH,
            name=b"epoch",
            is_sure=bool(loss or epoch["total"]),
            value=_at(epoch),
            total=_at(epoch, "total"),
            loss=_at(loss),
        )
    metric = loss or W.score.search(text)
    if metric is None or W.waiting.search(text):
        return None
    # Only a later line with the same words shows that this number changes.
    name = b" ".join(W.word.findall(text[: metric.start("value")])[-6:])
    return Form(kind=Kind.LOSS, name=name, loss=_at(loss), metric=_at(metric))


def _mlperf(text: bytes) -> Form | None:
    counts = {found["name"]: found for found in W.mlperf_count.finditer(text)}
    name = next(
        (key for key in (b"step_num", b"step", b"samples_count", b"epoch_num") if key in counts), None
    )
    if name is None:
        return None
    kind = Kind.STEP_WITH_LOSS if name.startswith(b"step") else Kind.EPOCH
    return Form(
        kind=Kind.EVALUATION if W.mlperf_aside.search(text) else kind,
        name=name,
        value=_at(counts[name]),
        loss=_at(W.mlperf_loss.search(text)),
    )
