import pytest

from guarded_run.causes import Cause
from guarded_run.errors import UsageError
from guarded_run.judging.advice import advice_for
from guarded_run.reading.patterns import Pattern
from guarded_run.reading.rules import Rulebook, built_in_rules
from tests.made_logs import OOM, read, steps, traceback

MESSAGES = {
    "gpu-oom": [
        "RuntimeError: CUDA driver error: out of memory",
        "RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp:830",
        OOM,
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 20.00 MiB",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.",
        "n1:7:9 [3] include/alloc.h:178 NCCL WARN Cuda failure 'out of memory'",
        "ResourceExhaustedError: OOM when allocating tensor with shape[8,8]",
    ],
    "host-oom": [
        "slurmstepd: error: Detected 2 oom-kill event(s) in StepId=7.batch.",
        "srun: error: n3: task 5: Out Of Memory",
        "=>> PBS: job killed: mem 9kb exceeded limit 8kb",
        "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
        "Error from slot1@n: Job has gone over memory limit of 4096 megabytes.",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed.",
        "job.sh: line 9: 4242 Killed                  python train.py",
        "OSError: [Errno 12] Cannot allocate memory",
    ],
    "shm-exhausted": [
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.",
        "RuntimeError: unable to write to file </torch_1_2_0>: No space left on device (28)",
        "n1:7:9 [0] include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device",
    ],
    "open-files": ["RuntimeError: received 0 items of ancdata", "OSError: [Errno 24] Too many open files"],
    "disk-full": [
        "OSError: [Errno 122] Disk quota exceeded",
        "RuntimeError: [enforce fail at inline_container.cc:424] . unexpected pos 64 vs 0",
    ],
    "storage-io": ["OSError: [Errno 116] Stale file handle", "OSError: [Errno 5] Input/output error: 'a'"],
    "gpu-hardware": [
        "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution",
        "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.",
        "HW Exception by GPU node-2 (Agent handle: 0x1) reason :GPU Hang",
    ],
    "gpu-mapping": [
        "ValueError: Total available GPUs 4 is less than total desired GPUs 8",
        "RuntimeError: HIP error: invalid device ordinal",
        "AssertionError: Invalid device id",
    ],
    "cuda-error": [
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "Memory access fault by GPU node-4 (Agent handle: 0x5) on address 0x7. Reason: Unknown.",
        "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
    ],
    "environment": [
        "XlaRuntimeError: UNIMPLEMENTED: Capture is not implemented for CUDA below version 12.3",
        "RuntimeError: DeepSpeed is not installed",
        "job.sh: line 9: /env/bin/python: No such file or directory",
        "ModuleNotFoundError: No module named 'flash_attn'",
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
        "python: error while loading shared libraries: libmpi.so.40: cannot open shared object file",
        "job.sh: line 3: torchrun: command not found",
    ],
    "network": [
        "n1:7:9 [0] ib.cc:1 NCCL WARN NET/IB : Got completion from peer 10.0.0.2<1> with error 12, opcode 0",
        "n1:7:9 [0] ibvwrap.cc:1 NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
        "RuntimeError: Gloo connectFullMesh failed with no error",
        "RuntimeError: CUDA error: peer access is not supported between these two devices",
    ],
    "rendezvous": [
        "ConnectionError: Failed to connect to Ray cluster at n1:6379",
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 joined.",
        "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
        "XlaRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. Barrier_id: PjRT_Client_Connect",
    ],
    "collective-timeout": [
        "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 9ms for recv operation",
        "[F ProcessGroupNCCL.cpp:1] ProcessGroupNCCL's watchdog got stuck for 480 seconds",
    ],
    "port-in-use": ["DistNetworkError: The server socket has failed to listen. name: EADDRINUSE"],
    "remote-service": [
        "OSError: Consistency check failed: file should be of size 9 but has size 1",
        "huggingface_hub.errors.HfHubHTTPError: 429 Client Error: Too Many Requests for url: https://h.test",
        "botocore.exceptions.EndpointConnectionError: Could not connect to the endpoint URL",
    ],
    "checkpoint-corrupt": [
        "SafetensorError: Error while deserializing: incomplete metadata",
        "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory",
        "SafetensorError: Error while deserializing header: MetadataIncompleteBuffer",
    ],
    "numerics": [
        "Batch 3: Invalid loss, terminating training",
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore.",
        "Loss is nan, stopping training",
    ],
    "native-crash": [
        "ERROR: Unexpected segmentation fault encountered in worker.",
        "Fatal Python error: Segmentation fault",
        "[n1:00042] Signal: Bus error (7)",
        "free(): invalid pointer",
        "ProcessExitedException: process 0 terminated with signal SIGSEGV",
        "=   KILLED BY SIGNAL: 11 (Segmentation fault)",
    ],
    "node-failure": [
        "srun: error: Node failure on n4",
        "ORTE has lost communication with a remote daemon.",
        "024 (1.000.000) 03/27 15:12:51 Job reconnection failed",
    ],
    "walltime": ["=>> PBS: job killed: walltime 61 exceeded limit 60", "TERM_RUNLIMIT: job killed"],
    "preempted": [
        "[2027-01-02T14:22:04.1] error: *** JOB 1 ON n2 CANCELLED AT 2027-01-02 DUE TO PREEMPTION ***",
        "004 (1.000.000) 03/27 15:12:51 Job was evicted.",
    ],
    "cancelled": ["KeyboardInterrupt", "TERM_OWNER: job killed by owner.", "Received 1 death signal"],
    "stall": [
        "One or more tensors were submitted ... waiting for remainder of ranks for more than 60 seconds"
    ],
    "user-error": [
        "Error in call to target 'models.Net':",
        "train.py: error: unrecognized arguments: --lr",
        "KeyError: 'input_ids'",
    ],
    "none": [
        "n1:7:9 [0] NCCL INFO dlerror: libnccl-net.so: cannot open shared object file\nstep 4/100",
        "n1:7:9 [0] ras/client_support.cc:1 NCCL WARN Call to bind failed: Address already in use",
        "W Could not load dynamic library 'libcudart.so'; dlerror: cannot open shared object",
        "x.py:3: UserWarning: CUDA out of memory is likely with this batch size",
        '    raise RuntimeError("CUDA out of memory")',
        "If you see CUDA out of memory, lower the batch size",
        "OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536, reducing to 32768",
        "uncorrectable ECC errors: 0",
        "MeanAbsoluteError: 0.25",
        "[n1:7:0] UCX  ERROR ibv_exp_query_device(mlx5_0) returned 38: No space left on device",
        "[W socket.cpp:1] [c10d] The client socket has failed to connect to [n1]:29500 (errno: 97).",
    ],
}


@pytest.mark.parametrize(("cause", "line"), [(c, line) for c, lines in MESSAGES.items() for line in lines])
def test_a_message_names_its_cause(cause, line):
    assert read(f"{steps(1, 3)}{line}\n").diagnose().cause == cause


@pytest.mark.parametrize(
    ("error", "frame", "cause"),
    [
        ("EOFError: Ran out of input", '"torch/serialization.py", line 1, in load', "checkpoint-corrupt"),
        ("EOFError", '"multiprocessing/connection.py", line 1, in _recv', "unknown"),
        ("TimeoutError: timed out", '"urllib3/connection.py", line 1, in connect', "remote-service"),
        ("RuntimeError: Connection refused", '"distributed/rendezvous.py", line 1, in f', "rendezvous"),
        ("IndexError: list index out of range", '"ddp.py", line 1, in root_device', "gpu-mapping"),
        ("IndexError: list index out of range", '"data.py", line 1, in __getitem__', "user-error"),
        ("mylib.BadBatch: too short", '"data.py", line 1, in f', "user-error"),
    ],
)
def test_the_frames_tell_like_errors_apart(error, frame, cause):
    assert read(traceback(error, inner=frame)).diagnose().cause == cause


def test_built_in_rules_are_sound():
    rules = built_in_rules()
    assert len({rule.name for rule in rules}) == len(rules)
    assert {rule.cause for rule in rules} == set(Cause) - {Cause.NONE, Cause.DID_NOT_RESUME}
    for rule in rules:
        for text in filter(
            None, [*([rule.match] if isinstance(rule.match, str) else rule.match), rule.unless]
        ):
            Pattern(text).check(rule.name)


@pytest.mark.parametrize("cause", sorted(set(Cause) - {Cause.NONE}))
def test_every_cause_has_advice(cause):
    assert advice_for(cause, {})


def test_a_users_rule_comes_before_the_built_in_ones():
    rule = {"match": r"shard (?P<rank>\d+) läuft", "cause": "storage-io", "advice": "Remount /data."}
    found = read(traceback("OSError: shard 3 läuft: Too many open files"), rules=[rule]).diagnose()
    assert (found.cause, found.rank, found.advice) == ("storage-io", 3, ("Remount /data.",))


def test_a_users_rule_has_exceptions_and_noise_mutes():
    rules = [
        {"match": "LINK DOWN", "unless": "eth9", "cause": "network"},
        {"match": "probe", "role": "noise"},
    ]
    assert read("LINK DOWN eth0\n", rules=rules).diagnose().cause == "network"
    assert read(f"LINK DOWN eth9\nprobe: {OOM}\n", rules=rules).diagnose().cause == "none"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"match": "a", "cause": "oom"}, "unknown cause 'oom'; choose from stall"),
        ({"regex": "a", "cause": "stall"}, "unknown key 'regex'; the keys are match"),
        ({"match": "a"}, "give it a cause"),
        ({"cause": "stall"}, "missing required field `match`"),
        ({"match": 3, "cause": "stall"}, "Expected `str"),
        ({"match": "(?<!a)b", "cause": "stall"}, "no look-around"),
        ({"match": "a", "unless": "(", "cause": "stall"}, "bad pattern"),
        ({"match": "a*", "cause": "stall"}, "matches an empty line"),
        ({"match": "a.{999}b.{999}c.{999}", "cause": "stall"}, "too complex"),
    ],
)
def test_a_bad_rule_is_refused_in_one_line(rule, message):
    with pytest.raises(UsageError, match=message) as refusal:
        Rulebook.load([rule])
    assert "\n" not in str(refusal.value)


def test_a_pattern_that_backtracks_elsewhere_is_harmless():
    rule = {"match": "^(a+)+$", "cause": "stall"}
    assert (
        read("a" * 100_000 + "!\n", rules=[rule], progress=["(a|aa)+(?P<step>b)"]).diagnose().cause == "none"
    )
