"""The adapter against real `scontrol` text, in states and races that are hard to bring about on demand."""

import os
import re
import time
from pathlib import Path

import pytest

from guarded_run.causes import Cause
from guarded_run.schedulers import scontrol, slurm, slurm_job, storage
from guarded_run.schedulers.calls import UnansweredError
from guarded_run.schedulers.protocol import Changes, Interruption, SchedulerError

SAMPLES = Path(__file__).parent / "samples"


def sample(kind, fields):
    text = (SAMPLES / f"slurm-scontrol-show-{kind}.txt").read_text().rstrip()
    for name, value in fields.items():
        text = re.sub(rf"(?<!\S){name}=\S*", "" if value is None else f"{name}={value}", text)
        if value is not None and not re.search(rf"(?<!\S){name}=", text):
            text += f"\n   {name}={value}"
    return text + "\n\n"


class Controller:
    """Job 7 runs on n1 and n2, with 200M on each, in a partition of four nodes."""

    def __init__(self, bin_dir):
        self.job, self.partition = {}, {}
        self.nodes = {f"n{index}": {} for index in range(1, 5)}
        self.requests = []
        self.before = {}  # what happens just before a request of this kind
        self.environ = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "PATH": str(bin_dir)}
        self.environ |= {"ENVIRONMENT": "BATCH", "SLURM_TASK_PID": str(os.getpid())}  # as after `exec`

    def adapter(self, **environ):
        adapter = slurm.Slurm(self.environ | environ)
        adapter.allocation()
        adapter.arrive(Path(self.environ["PATH"]))
        return adapter

    def cancel(self):
        self.job["JobState"] = "COMPLETING"

    @property
    def changes(self):
        return [" ".join(request) for request in self.requests if request[0] != "show"]

    def __call__(self, argv, **options):
        request = argv[1:] if argv[0] == "scontrol" else argv
        self.requests.append(request)
        self.before.get(request[0], lambda: None)()
        match request:
            case ["show", "job", _]:
                return sample("job", self.job)
            case ["show", "partition", _]:
                return sample("partition", self.partition)
            case ["show", "node", _]:
                return "".join(sample("node", {"NodeName": name} | own) for name, own in self.nodes.items())
            case ["show", "reservation", name]:
                return f"ReservationName={name} StartTime=1 EndTime=2\n   Nodes=n[1-2] NodeCnt=2\n"
            case ["requeue", *how] if len(how) == 1 or self.job.get("JobState") != "COMPLETING":
                self.job |= {"JobState": "COMPLETING", "Restarts": self.job.get("Restarts", 0) + 1}
        return ""


@pytest.fixture
def controller(tmp_path, monkeypatch):
    for program in ("scontrol", "srun"):
        (tmp_path / program).touch(0o755)
    fake = Controller(tmp_path)
    monkeypatch.setattr(scontrol, "call", fake)
    monkeypatch.setattr(slurm_job, "call", fake)
    monkeypatch.setattr(slurm.job_logs, "log_files", lambda named: [])
    return fake


def refuse(error):
    def raising():
        raise error

    return raising


def test_the_deadline_follows_the_job(controller):
    adapter = controller.adapter()
    first = adapter.allocation()
    assert (first.started_at, first.deadline, first.nodes) == (1798899540, 1798993320, ("n1", "n2"))
    controller.job |= {"EndTime": 1798899600, "PreemptTime": 1798899580}
    assert (adapter.allocation().deadline, adapter.allocation().preempted) == (1798899600, True)


def test_no_time_limit_is_no_deadline(controller):
    controller.job["EndTime"] = 1798899540 + 365 * 86400
    assert controller.adapter().allocation().deadline is None


def test_a_silent_controller_leaves_the_last_deadline(controller):
    adapter = controller.adapter()
    controller.before["show"] = refuse(UnansweredError("timed out"))
    assert adapter.allocation().deadline == 1798993320


@pytest.mark.parametrize(("grace", "pace"), [(0, 60), (20, 5), (120, 30), (3600, 120)])
def test_a_look_costs_one_call_and_fits_the_grace_period(controller, grace, pace):
    controller.partition["GraceTime"] = grace
    adapter = controller.adapter()
    controller.requests.clear()
    assert adapter.allocation().look_again_in == pace
    assert controller.requests == [["show", "job", "7"]]


def test_a_job_name_cannot_pose_as_a_field(controller):
    controller.job["JobName"] = "x Restarts=9 EndTime=5"
    allocation = controller.adapter().allocation()
    assert (allocation.deadline, allocation.superseded) == (1798993320, False)


def test_a_job_that_runs_again_elsewhere_supersedes_this_one(controller):
    adapter = controller.adapter()
    controller.job["Restarts"] = 1
    assert adapter.allocation().superseded


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"JobState": "COMPLETING"}, Interruption(Cause.CANCELLED)),
        ({}, Interruption(Cause.CANCELLED)),
        ({"JobState": "COMPLETING", "Reason": "TimeLimit"}, Interruption(Cause.WALLTIME)),
        ({"JobState": "COMPLETING", "Restarts": 1}, Interruption(Cause.PREEMPTED, comes_back=True)),
        ({"JobState": "COMPLETING", "PreemptTime": 1798899550}, Interruption(Cause.PREEMPTED)),
        ({"JobState": "SIGNALING", "PreemptTime": 1798899550}, Interruption(Cause.PREEMPTED)),
        ({"JobState": "COMPLETING", "Reason": "NodeDown"}, Interruption(Cause.NODE_FAILURE)),
    ],
)
def test_why_term_came(controller, fields, expected):
    adapter = controller.adapter()
    controller.job |= fields
    assert adapter.why_signalled() == expected


def test_a_failed_node_is_named_but_a_draining_one_has_not_failed(controller):
    adapter = controller.adapter()
    controller.job |= {"JobState": "COMPLETING", "Restarts": 1}
    controller.nodes["n1"]["State"] = "MIXED+DRAIN"
    assert adapter.why_signalled().cause is Cause.PREEMPTED
    controller.nodes["n2"]["State"] = "DOWN+NOT_RESPONDING"
    assert adapter.why_signalled() == Interruption(Cause.NODE_FAILURE, True, "n2")


def test_an_end_before_the_grace_period_is_over_is_a_cancel(controller):
    controller.job |= {"PreemptTime": 1798899550, "EndTime": 1798899570}
    adapter = controller.adapter()
    controller.job |= {"JobState": "COMPLETING", "EndTime": 1798899560}
    assert adapter.why_signalled().cause is Cause.CANCELLED


def test_a_requeue_keeps_the_users_exclusions_and_never_holds(controller, tmp_path):
    controller.job["ExcNodeList"] = "n[4]"
    changes = Changes(exclude=("n2",), more_memory=True)
    requeued = controller.adapter().requeue(tmp_path, Cause.GPU_HARDWARE, changes)
    assert controller.changes == [
        "requeue Incomplete 7",
        "update JobId=7 ExcNodeList=n[4],n2 MinMemoryNode=400",
    ]
    assert (requeued.exit_code, requeued.cancelled) == (75, False)
    assert requeued.changed[:2] == ("- ExcNodeList=n[4]", "+ ExcNodeList=n[4],n2")


@pytest.mark.parametrize("moment", ["show", "requeue"])
def test_a_cancel_beats_a_requeue(controller, tmp_path, moment):
    adapter = controller.adapter()
    controller.before[moment] = controller.cancel
    assert adapter.requeue(tmp_path, Cause.WALLTIME, Changes(exclude=("n2",))).cancelled
    assert "Restarts" not in controller.job


def test_a_cancel_just_before_the_update_is_reported(controller, tmp_path):
    controller.before["update"] = refuse(SchedulerError("scontrol: Job has already finished for job 7"))
    assert controller.adapter().requeue(tmp_path, Cause.GPU_HARDWARE, Changes(exclude=("n2",))).cancelled


def test_a_requeue_whose_answer_is_lost_is_not_repeated_and_gets_its_changes(controller, tmp_path):
    def carry_out_in_silence():
        controller.job |= {"JobState": "COMPLETING", "Restarts": 1}
        raise UnansweredError("scontrol: Socket timed out on send/recv operation")

    controller.before["requeue"] = carry_out_in_silence
    controller.adapter().requeue(tmp_path, Cause.GPU_HARDWARE, Changes(exclude=("n2",)))
    assert controller.changes == ["requeue Incomplete 7", "update JobId=7 ExcNodeList=n2"]


def test_a_refused_update_is_not_reported_as_a_change(controller, tmp_path):
    controller.before["update"] = refuse(SchedulerError("scontrol: Access/permission denied"))
    requeued = controller.adapter().requeue(tmp_path, Cause.GPU_HARDWARE, Changes(exclude=("n2",)))
    assert (requeued.changed, requeued.cancelled) == ((), False)
    assert "permission denied" in requeued.note


def test_a_job_that_is_already_requeued_only_gets_its_changes(controller, tmp_path):
    adapter = controller.adapter()
    controller.job |= {"JobState": "COMPLETING", "Restarts": 1}
    adapter.requeue(tmp_path, Cause.NODE_FAILURE, Changes(exclude=("n2",)))
    assert controller.changes == ["update JobId=7 ExcNodeList=n2"]


def test_only_a_timed_out_job_gets_a_plain_requeue(controller, tmp_path):
    adapter = controller.adapter()
    controller.job |= {"JobState": "COMPLETING", "Reason": "TimeLimit"}
    assert not adapter.requeue(tmp_path, Cause.WALLTIME, Changes()).cancelled
    assert controller.changes == ["requeue 7"]


def test_a_cancelled_job_that_a_framework_revived_is_cancelled_again(controller, tmp_path):
    adapter = controller.adapter()
    controller.cancel()
    assert adapter.why_signalled().cause is Cause.CANCELLED
    adapter.leave(tmp_path)
    assert controller.changes == []
    controller.job["Restarts"] = 1
    adapter.leave(tmp_path)
    assert controller.changes == ["scancel 7"]


@pytest.mark.parametrize(("array", "target"), [("7", "7_3"), ("5", "7")])
def test_a_request_reaches_one_array_task(controller, tmp_path, array, target):
    controller.job["ArrayJobId"] = array
    adapter = controller.adapter(SLURM_ARRAY_JOB_ID=array, SLURM_ARRAY_TASK_ID="3")
    adapter.requeue(tmp_path, Cause.WALLTIME, Changes())
    assert controller.changes == [f"requeue Incomplete {target}"]
    assert adapter.run_id() == f"slurm-{array}_3"


def test_variables_inherited_from_a_submitting_job_do_not_count(controller, tmp_path):
    adapter = controller.adapter(SLURM_ARRAY_JOB_ID="2", SLURM_ARRAY_TASK_ID="3", SLURM_RESTART_COUNT="4")
    assert (adapter.run_id(), adapter.restarts) == ("slurm-7", 0)
    assert not adapter.requeue(tmp_path, Cause.WALLTIME, Changes()).cancelled
    assert controller.changes == ["requeue Incomplete 7"]


@pytest.mark.parametrize(
    ("job", "nodes", "excluded"),
    [
        ({}, {}, "n2,n3"),
        ({"NumNodes": 3}, {}, "n2"),
        ({"ExcNodeList": "n4"}, {}, "n4,n2"),
        ({}, {"State": "IDLE+DRAIN"}, "n2,n4"),
        ({}, {"RealMemory": 100}, "n2,n4"),
        ({}, {"CPUTot": 1}, "n2,n4"),
        ({"TresPerNode": "gres:gpu:1"}, {"Gres": "gpu:v100:1"}, "n2,n4"),
        ({"Features": "old|new"}, {"AvailableFeatures": "new"}, "n2,n4"),
        ({}, {"AvailableFeatures": "rack4", "Gres": "gpu:1"}, "n2,n3"),
        ({"ReqNodeList": "n2"}, {}, "n3,n4"),
    ],
)
def test_enough_fitting_nodes_are_always_left(controller, tmp_path, job, nodes, excluded):
    controller.job |= job
    controller.nodes["n4"] |= nodes
    wanted = ("n2", "gone", "n1 TimeLimit=1", "n3", "n4", "n1")
    controller.adapter().requeue(tmp_path, Cause.WALLTIME, Changes(exclude=wanted))
    assert controller.changes[-1] == f"update JobId=7 ExcNodeList={excluded}"


@pytest.mark.parametrize("job", [{"NumNodes": 4}, {"ReqNodeList": "n[1-2]"}, {"Reservation": "course"}])
def test_a_faulty_node_that_the_job_needs_is_an_obstacle(controller, tmp_path, job):
    controller.job |= job
    adapter, changes = controller.adapter(), Changes(exclude=("n2",))
    assert "cannot run without n2" in adapter.requeue_obstacle(tmp_path, Cause.GPU_HARDWARE, changes)
    assert adapter.requeue_obstacle(tmp_path, Cause.WALLTIME, changes) is None


@pytest.mark.parametrize(
    ("job", "partition", "node", "update"),
    [
        ({"MinMemoryNode": "1.50G"}, {}, {}, "MinMemoryNode=3072"),
        ({"MinMemoryNode": "10G"}, {}, {}, "MinMemoryNode=16000"),
        ({"MinMemoryNode": "10G"}, {}, {"MemSpecLimit": 1000}, "MinMemoryNode=15000"),
        ({}, {"MaxMemPerNode": 300}, {}, "MinMemoryNode=300"),
        ({}, {"MaxMemPerCPU": 60}, {}, "MinMemoryNode=240"),
        ({"MinMemoryNode": None, "MinMemoryCPU": "3000M"}, {}, {}, "MinMemoryCPU=4000"),
    ],
)
def test_memory_doubles_up_to_what_a_node_can_give(controller, tmp_path, job, partition, node, update):
    controller.job |= job
    controller.partition |= partition
    controller.nodes["n2"] |= node
    adapter = controller.adapter(SLURM_JOB_CPUS_PER_NODE="4(x1),1")
    adapter.requeue(tmp_path, Cause.HOST_OOM, Changes(more_memory=True))
    assert controller.changes[-1] == f"update JobId=7 {update}"


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ({"MinMemoryNode": "0"}, "all the memory"),
        ({"MinMemoryNode": "16000M"}, "most memory"),
        ({"Requeue": 0}, "requeueing is off"),
        ({"BatchFlag": 0}, "only batch jobs"),
    ],
)
def test_obstacles_are_named(controller, tmp_path, job, said):
    controller.job |= job
    assert said in controller.adapter().requeue_obstacle(tmp_path, Cause.HOST_OOM, Changes(more_memory=True))


@pytest.mark.parametrize("variable", ["SLURM_TMPDIR", "TMPDIR"])
def test_a_run_folder_in_the_jobs_own_scratch_is_an_obstacle(controller, variable):
    adapter = controller.adapter(**{variable: "/scratch/job.7"})
    assert "outlive" in adapter.requeue_obstacle(Path("/scratch/job.7/run"), Cause.WALLTIME, Changes())
    assert adapter.requeue_obstacle(Path("/scratch/run"), Cause.WALLTIME, Changes()) is None


def test_a_local_disk_stays_behind_only_where_home_is_shared():
    mounts = {Path("/"): "ext4", Path("/shared"): "lustre"}
    assert storage.stays_behind(Path("/local/run"), ["/shared/alice"], mounts)
    assert not storage.stays_behind(Path("/shared/run"), ["/shared/alice"], mounts)
    assert not storage.stays_behind(Path("/local/run"), ["/users/alice"], mounts)
    assert Path("/") in storage.file_systems()


def test_without_scontrol_the_environment_and_exit_75_do(controller, tmp_path):
    end = int(time.time()) + 600
    adapter = controller.adapter(PATH="/nowhere", SLURM_JOB_END_TIME=str(end))
    assert (adapter.allocation().deadline, adapter.allocation().nodes) == (end, ("n1", "n2"))
    assert adapter.requeue_obstacle(tmp_path, Cause.WALLTIME, Changes(exclude=("n3",))) is None
    assert "without scontrol" in adapter.requeue_obstacle(tmp_path, Cause.HOST_OOM, Changes(more_memory=True))
    assert adapter.requeue(tmp_path, Cause.WALLTIME, Changes()).exit_code == 75
    assert adapter.on_every_node(["true"]) is None
    assert controller.requests == []


def test_only_an_allocated_node_can_be_blamed(controller):
    allocation = controller.adapter().allocation()
    names = ["n2", "n2.cluster.example", "n3", "n22", "", None]
    assert [allocation.node_named(name) for name in names] == ["n2", "n2", None, None, None, None]


def test_a_job_that_a_preemption_cancelled_is_not_revived(controller, tmp_path):
    adapter = controller.adapter()
    controller.job |= {"JobState": "COMPLETING", "PreemptTime": 1798899550}
    cause = adapter.why_signalled().cause
    assert "for good" in adapter.requeue_obstacle(tmp_path, cause, Changes())


@pytest.mark.parametrize(
    ("state", "failed"), [("DOWN+NOT_RESPONDING", True), ("IDLE+CLOUD+POWERED_DOWN", False)]
)
def test_a_node_that_only_sleeps_has_not_failed(controller, state, failed):
    controller.nodes = {"n3": {"State": state}}
    assert controller.adapter().has_failed("n3.cluster.example") is failed


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", Interruption(Cause.CANCELLED)),
        (" DUE to SIGNAL Terminated", Interruption(Cause.CANCELLED)),
        (" DUE TO TIME LIMIT", Interruption(Cause.WALLTIME)),
        (" DUE TO PREEMPTION", Interruption(Cause.PREEMPTED, True)),
        (" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS", Interruption(Cause.NODE_FAILURE, True)),
    ],
)
def test_without_scontrol_this_runs_line_in_the_log_tells_why(
    controller, tmp_path, monkeypatch, suffix, expected
):
    line = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2027-01-02T14:22:53{} ***\n"
    log = tmp_path / "slurm-7.out"
    log.write_text(line.format(" DUE TO JOB REQUEUE"))
    monkeypatch.setattr(slurm.job_logs, "log_files", lambda named: [log])
    adapter = controller.adapter(PATH="/nowhere")
    log.write_text(log.read_text() + line.format(suffix))
    assert adapter.why_signalled() == expected
