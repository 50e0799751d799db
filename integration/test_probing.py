"""The probes against NVML's real bindings over a faked driver, and PyTorch's flight recorder."""

import subprocess
import time

import pytest

from guarded_run.probing.collectives import last_collectives
from integration.test_stalls import IMPATIENT, JOBS, PAUSES, alone, kills
from tests.support import python, wait_for


@pytest.fixture
def driver(work):
    """Gives a function that sets what the driver reports."""
    library, state = work.path / "libnvidia-ml.so.1", work.path / "nvml"
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", "-o", library, JOBS / "fake_nvml.c"], check=True)
    work.env |= {"LD_LIBRARY_PATH": str(work.path), "FAKE_NVML": str(state)}

    def report(busy=0, memory=0, pid=0):
        (work.path / "next").write_text(f"{busy} {memory} {pid} 0")
        (work.path / "next").replace(state)

    report()
    return report


def ask(work, expression):
    done = work.call(python(f"from guarded_run.probing import gpus, health; print({expression})"))
    assert not done.stderr
    return done.stdout.strip()


def test_readings(work, driver):
    driver(busy=100, memory=35, pid=77)
    assert ask(work, "gpus.inventory()") == "Inventory(count=2, nvlink=True)"
    assert ask(work, "gpus.sample({77}, 0, has_device=True)") == (
        "(GpuSample(index=0, busy_percent=100, memory_percent=35, nvlink_bytes=14336, pids=(77,)),)"
    )
    assert ask(work, "gpus.wait_for_release({77}, 0.5), gpus.wait_for_release({78}, 0.5)") == "False True"


def test_a_sick_driver_costs_only_its_readings(work, driver):
    driver(busy=-1)
    assert ask(work, "gpus.readings(timeout=2)") == "None"
    driver(busy=-2)
    assert ask(work, "health.node_fault('.', 2)") == "the GPU driver does not answer"
    driver(busy=-3)
    assert ask(work, "health.node_fault('.', 2)") == "GPU 1 has fallen off the bus"


def test_gpu_memory_traffic_keeps_a_job_alive_and_the_relaunch_waits_for_the_memory(work, driver):
    guard = work.start(alone("lock", "--at=20"), *IMPATIENT)
    (rank,) = wait_for(lambda: [each for each in work.processes() if each.cmdline()[1:2] == [str(PAUSES)]])
    driver(busy=100, memory=40, pid=rank.pid)
    wait_for((work.path / "began-lock").exists)
    time.sleep(6)
    assert rank.is_running()
    driver(pid=rank.pid)
    rank.wait(60)
    time.sleep(3)
    assert len(work.summary["attempts"]) == 1
    driver()
    assert guard.wait() == 0
    assert [kill["state"] for kill in kills(work)] == ["idle"]


def test_a_real_flight_record(work):
    code = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for _ in range(3):
            dist.all_reduce(torch.ones(1))
        open("dump", "wb").write(torch._C._distributed_c10d._dump_fr_trace())
    """
    work.call(python(code), env=work.env | {"TORCH_FR_BUFFER_SIZE": "2"})
    assert last_collectives((work.path / "dump").read_bytes()) == {"0": 3}
