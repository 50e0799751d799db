"""The PBS adapter, against records of a real OpenPBS 23."""

import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.causes import Cause
from guarded_run.schedulers.pbs import Pbs
from guarded_run.schedulers.pbs_jobs import PbsJob, parse_jobs
from guarded_run.schedulers.pbs_queue import PbsQueue
from guarded_run.schedulers.pbs_request import Request, directives_in, submitted_with
from guarded_run.schedulers.protocol import Changes, Interruption, SchedulerError

SAMPLES = Path(__file__).parent / "samples"
STARTED = 1798899913
DELETED = "Job run at Sat Jan 02 at 14:25 on (pbshost:ncpus=1) and terminated by alice@pbshost"


def sample(name):
    return (SAMPLES / f"pbs-qstat-{name}.json").read_text()


class Site:
    def __init__(self, path):
        self.path = path
        (path / "env.pbs").write_text("#!/bin/sh\n")
        (path / "nodes").write_text("a.site\na.site\nb.site\nb.site\n")
        self.command("qstat", 'for id; do :; done; cat "$id.json"')
        self.command("qsub", "printf '%s\\n' \"$@\" > qsub.words; echo 'Welcome'; echo 1.pbshost")
        self.command("qdel", 'echo "$@" > qdel.words')
        self.environ = {
            "PATH": f"{path}:/usr/bin:/bin",
            "PBS_JOBID": "0.pbshost",
            "PBS_O_WORKDIR": str(path),
            "PBS_NODEFILE": str(path / "nodes"),
        }
        self.shows()

    def command(self, name, body):
        (self.path / name).write_text(f"#!/bin/sh\ncd {self.path}\n{body}\n")
        (self.path / name).chmod(0o755)

    def shows(self, job_id="0.pbshost", name=None, **fields):
        job = json.loads(sample("running"))["Jobs"]["0.pbshost"] | fields
        job["Variable_List"]["PBS_O_PATH"] = "/usr/bin:/bin"
        (self.path / f"{name or job_id}.json").write_text(json.dumps({"Jobs": {job_id: job}}))

    def requeue(self, **environ):
        return Pbs(self.environ | environ).requeue(self.path / "run", Cause.WALLTIME, Changes())

    @property
    def qsub(self):
        return " ".join((self.path / "qsub.words").read_text().splitlines())


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.parametrize("name", ["just-started", "running"])
def test_the_deadline_is_the_start_and_the_walltime(name):
    assert parse_jobs(sample(name))["0.pbshost"].deadline == STARTED + 5400


def test_the_exit_status_tells_a_walltime_kill():
    job = parse_jobs(sample("walltime-exceeded"))["1.pbshost"]
    assert (job.ended, job.cause) == (True, Cause.WALLTIME)


def test_the_allocation_has_each_node_once(site):
    allocation = Pbs(site.environ).allocation()
    assert (allocation.deadline, allocation.nodes) == (STARTED + 5400, ("a.site", "b.site"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stime": "Sat Jan  2 14:25:13 2021"}, Interruption(Cause.WALLTIME)),
        ({"stime": "Sat Jan  2 14:25:13 2021", "comment": DELETED}, Interruption(Cause.CANCELLED)),
        ({"substate": 60}, Interruption(Cause.PREEMPTED, comes_back=True)),
        ({"stime": time.asctime(time.gmtime())}, Interruption(Cause.CANCELLED)),
    ],
)
def test_why_term_came(site, fields, expected):
    site.shows(**fields)
    assert Pbs(site.environ).why_signalled() == expected


def test_a_successor_asks_for_the_same_and_keeps_the_log(site):
    assert site.requeue().note == "the run continues in job 1.pbshost"
    assert site.qsub == (
        "-N env -j oe -l walltime=01:30:00 -l select=2:ncpus=1:mem=200mb:mpiprocs=1 "
        "-o /home/alice/run/env.out.after-0 -W depend=afterany:0.pbshost "
        f"-v GUARDED_RUN_CONTINUES={site.path}/run,GUARDED_RUN_AFTER=0.pbshost {site.path}/env.pbs"
    )


def test_one_task_of_an_array_is_continued_with_the_arrays_options(site):
    site.shows("4[7].pbshost", Submit_arguments="")
    site.shows("4[].pbshost", Submit_arguments="-J 1-9 -h -W depend=afterok:2,umask=7 -q gpu env.pbs")
    site.requeue(PBS_JOBID="4[7].pbshost")
    assert site.qsub.startswith("-W umask=7 -q gpu -J 7-8:2 -v ")


def test_a_deleted_job_gets_no_successor(site):
    site.shows(comment=DELETED)
    assert site.requeue().cancelled and not (site.path / "qsub.words").exists()


def test_a_qdel_during_qsub_takes_the_successor_along(site):
    site.shows(name="deleted", comment=DELETED)
    site.command("qsub", "mv deleted.json 0.pbshost.json; echo 1.pbshost")
    assert site.requeue().cancelled
    assert (site.path / "qdel.words").read_text() == "1.pbshost\n"


def test_nothing_is_submitted_while_qstat_is_silent(site):
    site.command("qstat", "exit 2")
    with pytest.raises(SchedulerError, match="qdel cannot be ruled out"):
        site.requeue()


def test_a_run_folder_in_the_jobs_scratch_is_an_obstacle(site):
    scratch = site.path / "pbs.0.pbshost"
    pbs = Pbs(site.environ | {"TMPDIR": str(scratch)})
    assert "would not outlive" in pbs.requeue_obstacle(scratch / "run", Cause.WALLTIME, Changes())
    assert pbs.requeue_obstacle(site.path / "run", Cause.WALLTIME, Changes()) is None


def test_a_command_runs_once_on_each_node_and_stays_words(site):
    assert Pbs(site.environ).on_every_node(["true"]) is None
    site.command("pbsdsh", 'index=$2; shift 3; "$@" > "task-$index"')
    subprocess.run(Pbs(site.environ).on_every_node(["echo", "$(id); x"]), env=site.environ, check=True)
    assert {path.name: path.read_text() for path in site.path.glob("task-*")} == {
        "task-0": "$(id); x\n",
        "task-2": "$(id); x\n",
    }


def test_a_server_without_history_still_shows_its_live_jobs(site):
    site.command("qstat", 'case "$*" in *-x*) echo "{}";; *-E*) cat 0.pbshost.json;; esac')
    assert [(job.id, job.ended) for job in PbsQueue(site.environ).jobs(["0.pbshost"])] == [
        ("0.pbshost", False)
    ]


def test_variables_get_their_spelling_back():
    printed = {"RUN": "7", "SEED": "1.2345678901234567e+19", "TEXT": r"x\"y\\z", "FLAG": "True", "LR": "0.5"}
    present = {"RUN": "007", "SEED": "12345678901234567890", "FLAG": "true", "LR": "0.25"}
    assert PbsJob(variables=printed).submitted_variables(present) == present | {"TEXT": 'x"y\\z', "LR": "0.5"}


@pytest.mark.parametrize(
    ("line", "options", "script"),
    [
        ("", [], None),
        ("-Vq gpu", [("-V", ""), ("-q", "gpu")], None),
        ("-lwalltime=9 -V a.pbs", [("-l", "walltime=9"), ("-V", "")], "a.pbs"),
        ("-o my logs/x a.pbs", [("-o", "my logs/x")], "a.pbs"),
        ("-v ARGS=-l 3 -q debug a.pbs", [("-v", "ARGS")], "a.pbs"),
    ],
)
def test_the_qsub_line_is_read_back(line, options, script):
    job = PbsJob(submit_arguments=line, variables={"ARGS": "-l 3 -q debug"})
    assert submitted_with(job, {}) == (options, script)


def test_directives_end_at_the_first_command():
    script = "#!/bin/sh\n#PBS -N 'a b' # name\n\n#PBS -l walltime=1,\\\nmem=2gb\necho\n#PBS -q late\n"
    assert directives_in(script) == [("-N", "a b"), ("-l", "walltime=1,mem=2gb")]


@pytest.mark.parametrize(
    ("resources", "hosts", "expected"),
    [
        ("select=2:mem=2GB:vmem=1gb+1:mem=100mb", ["a", "b"], "select=2:mem=4096mb:vmem=1gb+1:mem=200mb"),
        ("select=2:mem=4gb", ["a", "a"], "select=2:mem=5000mb"),
        ("ncpus=96,mem=12gb", ["a", "b"], "mem=20000mb"),
        ("select=1:mem=10gb", ["a"], "all the memory"),
        ("select=1:ncpus=4", ["a"], "add mem="),
    ],
)
def test_more_memory_stays_within_a_node(resources, hosts, expected):
    request = Request([], [("-l", resources)])
    if "mb" in expected:
        assert request.with_more_memory(10000, hosts)[0].options == [("-l", expected)]
    else:
        with pytest.raises(SchedulerError, match=expected):
            request.with_more_memory(10000, hosts)


@given(st.text("#PBS -lvoWJ=,'\"\\\n1:mem", max_size=60), st.integers(0, 2000), st.text(max_size=3))
def test_the_readers_raise_nothing_but_scheduler_errors(text, cut, filler):
    with suppress(SchedulerError):
        options = submitted_with(PbsJob(submit_arguments=text), {})[0]
        request = Request(options, directives_in(f"#PBS {text}")).following("3.s", "/")
        assert request.with_more_memory(99, [])[0].argv("s")[0] == "qsub"
    with suppress(SchedulerError):
        for job in parse_jobs(sample("running")[:cut] + filler + sample("running")[cut + 1 :]).values():
            assert job.deadline is None or job.deadline > 0
