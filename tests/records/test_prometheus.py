import math

from prometheus_client.parser import text_string_to_metric_families

from guarded_run.causes import Cause
from guarded_run.judging.verdicts import Verdict
from guarded_run.records.prometheus import render
from guarded_run.summary import Attempt, Summary


def parsed(summary):
    return {
        (sample.name.removeprefix("guarded_run_"), *dict(sample.labels, run=None).values()): sample.value
        for family in text_string_to_metric_families(render(summary))
        for sample in family.samples
        if sample.labels["run"] == summary.run_id
    }


def test_the_official_parser_reads_the_values_whatever_the_run_is_called():
    attempts = [
        Attempt(number=1, command=[], cause=Cause.STALL),
        Attempt(number=2, command=[], last_step=40, loss=math.nan),
    ]
    values = parsed(Summary(run_id='a"} 1\n\\', attempts=attempts, verdict=Verdict(state="idle")))
    assert values["step", None] == 40
    assert values["attempts_total", None] == 2
    assert math.isnan(values["loss", None])
    assert values["outcome", None, "running"] == values["verdict", None, "idle"] == 1
    assert values["interruptions_total", None, "stall"] == 1
    assert values["interruptions_total", None, "gpu-oom"] == 0


def test_what_is_not_known_is_left_out():
    values = parsed(Summary(run_id="a"))
    assert values["attempts_total", None] == 0
    assert ("step", None) not in values
