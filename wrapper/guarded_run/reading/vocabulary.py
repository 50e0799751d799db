"""The words and punctuation of progress lines. The patterns see lower case, with every digit as 0."""

import re


def _any(*alternatives: bytes) -> bytes:
    return b"|".join(alternatives)


_INTEGER = rb"0{1,3}(?:,000){1,4}(?![0,]*\.0)|0{1,15}"
_TOTAL = rb"(?: {0,3}(?:/|of) {0,12}(?P<total>" + _INTEGER + rb"))?"
_JOIN = rb"[\"'\]) \t:=#\[(|]{0,16}"

_PATTERNS = {
    # Bars
    "tqdm": rb"0{1,3}%\|[^|]{0,600}\| {0,4}"
    rb"(?P<value>[0.]{1,15}(?P<unit>[kmgt])?)/(?P<total>[0.]{1,15}[kmgt]?)",
    "open_tqdm": rb"(?<![\w./])(?P<value>0{1,15})(?:/\?|[a-z]{2,10}) \[0[0:]{4,9}[,<]",
    "rich": rb"(?:\xe2[\x94\x95].){3,200} {1,9}(?:0+% +)?(?P<value>0{1,15})/(?:(?P<total>0{1,15})|--|\?)",
    "keras": rb" {0,9}(?P<value>0{1,15})/(?:(?P<total>0{1,15})|unknown) (?:\[[=>.]{5}|\xe2\x94|- 0|0+s )",
    "rate": rb"(?<![0.])(?P<value>0{1,9}(?:\.0{1,9})?) ?"
    rb"(?:(?:it|step|batch)s?/s|(?P<seconds>s)/(?:it|step|batch))",
    "data_rate": rb"b/s|examples/s|files/s",
    # Counters
    "keyword": rb"(?<![a-z])(?P<name>"
    + _any(
        rb"(?:global|train(?:ing)?|optim(?:izer)?)[_ /]?(?:step|iter(?:ation)?)s?",
        rb"num_updates|(?:total_)?timesteps?|(?:env_)?steps?|iter(?:ation)?s?|itr?|batch|updates?|episode|round",
    )
    + rb")(?:_num|_idx|_id)?"
    + _JOIN
    + rb"(?P<value>"
    + _INTEGER
    + rb"k?)(?![0%]|\.0|e[-+]0|ms|s0)"
    + _TOTAL,
    "epoch": rb"(?<![a-z_-])(?:epoch|ep(?!=))(?:_num|\((?:train|val|test)\))?"
    + _JOIN
    + rb"(?P<value>0{1,9})(?!0|e-)"
    + _TOTAL,
    "fraction": rb"(?<![\w/.=-])(?<!0:)(?P<value>0{1,12}) ?(?:/| of ) {0,12}(?P<total>0{1,12})"
    rb"(?![0/%]|\.0|[ -]00:00:| ?[kmgt]i?b|[a-z])",
    # As from print(i, loss), "[epoch, i] loss: ..." and "after 10 steps"
    "unnamed": rb"(?:^(?:\[0{1,4}, +|[it] ?[=:] ?)?|(?:after|processed) )(?P<value>0{1,8})[\]:,]?[ \t|]+(?:"
    + _any(
        rb"(?:train.?)?loss\W|(?:training )?(?:steps|batches|iterations)\b.*loss",
        rb"(?:train )?(?P<loss>0{1,6}\.0{3,20}(?:e-00)?)(?:[ \t]+0+\.0+){0,3}\s*$|tensor\(0+\.0",
    )
    + rb")",
    "score": rb"(?:(?:reward|fitness|mse)s?[ :=]|return[:=])[ :=]{0,4}(?P<value>-?0{1,12}\.0{1,20})",
    "outer_counter": rb"(?:\[ {0,4}|train: {1,4})(?P<value>0{1,6})(?:/0{1,6})?\]?,? {0,3}\[ *$",
    "loss": rb"loss(?!_?scal|_?weight|_?coef)(?P<part>[\w/]{0,20}?)(?: train)?[\"' :=(\[|]{1,12}(?:tensor\()?"
    rb"(?P<value>-?(?:0{1,12}\.0{0,20}(?:e[-+]?0{1,3})?|0{1,12}(?:e[-+]?0{1,3})?(?![0/:])|nan\b|inf\b))",
    "whole_loss": rb"(?:^|[^\w/.]|total_|train[_/])$",
    "mlperf_count": rb'"(?P<name>step_num|step|samples_count|epoch_num)": (?P<value>0{1,15})',
    "mlperf_aside": rb'"(?:key": "(?:eval_st|block_)|validation_)',
    "mlperf_loss": rb'train_loss"(?:, "value")?: (?P<value>[^,}]{1,30})',
    # What stands before a number that is a setting, as in "warmup steps 100"
    "setting": rb"(?:(?<![a-z])(?:"
    + _any(
        rb"total|max|min|num|of|warm_?up|every|per|accum\w*|sav(?:e|ing)|log(?:ging)?|decay|start|stop|end",
        rb"last|first|initial|micro|mini|global|resume|from|until|optimization|fps",
    )
    + rb")[ _-]|[a-z]_|[a-z]{2}[.-]|--|/|\(|size: 0+ \| )$",
    "no_setting": rb"(?:val|test|eval|cur|current)_$|0/$|(?:^|[0\]:]\)?) *\($|train(?:er|ing)?/$",
    "listed": rb"[ \t]{2}|.{0,200}[=:] ?[\[(]0+, |.{0,60},$",
    "statement": rb"(?:.{0,40}[\]:|0] )?(?:global_|eval )?step[ =]0+(?:[ :]|$)",
    "heading": rb"[\]):. -]{1,4}[a-z]{3,}[a-z ,.'-]*$",
    # What a line is about
    "word": rb"[a-z]{2,}",
    "file_name": rb"\S*(?:\.py|/\S*/)\S*",
    "metric": rb"loss|(?<![a-z])(?:lr|acc|ppl|reward|grad|nll|mse|bpb|mfu|learning.rate)|accuracy",
    "measure": rb"[a-z][:=] ?-?0{1,9}\.00",
    "training": rb"(?<![a-z])(?:train|epoch|steps?\b|iter|fine.?tun|optimi[sz])",
    "evaluation": rb"(?<![a-z])(?:"
    + _any(rb"eval|val(?![a-z])|valid|test(?!s)|predict|infer|sanity|generat(?!or)|sampling|rollout|scoring")
    + rb")",
    "chore": _any(
        rb"load(?!er)|shard|fetch|(?<![a-z])map|filter|token[iy]|extract|pars|resolv|cach|scan|convert|sav|writ",
        rb"(?<![a-z])read|copy|build|compil|captur|skip|prepar|preprocess|index|pack|split|format|applying",
        rb"truncat|files|autotun|install|quantiz|calibrat|finding|embedding|encod",
    ),
    "never_progress": rb"heart.?beat|telemetry|keep.?alive|namespace\(|error: +[^-0 ]|nccl warn",
    "waiting": _any(
        rb"\balive|waiting|\bpoll|watchdog|uptime|\bping|\btick|\bstill\b|sleeping|health.?check|monitor",
        rb"no progress|stalled|stuck|\bidle",
    ),
    "retrying": rb"retr(?:y|ies|ied)|attempt|\btr(?:y|ies|ial)\b|reconnect|restart",
    "gauge": _any(
        rb"\butil(?!s)|\btemp|power|\bcpu|\brss|\bdisk|\bfan\b|queue|clients|joined|ready|member|channel",
        rb"\b(?:gpu|rank|worker|node|process|device|mem\w*)s?\W{0,3}0+ ?(?:/|of)",
    ),
    "only_mentions": _any(
        rb"error (?![-0=:]|rate)|warning:",
        rb"file \"|\.{7} \S+$|stepid|slurmstepd|srun:|^wandb:|http|will |overflow",
        rb"(?:sav|load|resum|restor)(?:ing|ed?)\b.{0,60}(?:checkpoint|ckpt|model|state|from|at |step)",
        rb"checkpoint.{0,40}(?:saved|loaded|step)|continuing training|start(?:s|ing)? (?:at|from) ",
    ),
}


class _Words:
    """Each pattern is compiled on first use: most jobs need only a few."""

    def __getattr__(self, name: str) -> re.Pattern[bytes]:
        if name not in _PATTERNS:
            raise AttributeError(name)
        compiled = self.__dict__[name] = re.compile(_PATTERNS[name])
        return compiled


WORDS = _Words()
