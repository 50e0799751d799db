"""Why an attempt ended."""

from enum import StrEnum


class Cause(StrEnum):
    NONE = "none"
    STALL = "stall"
    COLLECTIVE_TIMEOUT = "collective-timeout"
    NETWORK = "network"
    RENDEZVOUS = "rendezvous"
    STORAGE_IO = "storage-io"
    REMOTE_SERVICE = "remote-service"
    PORT_IN_USE = "port-in-use"
    GPU_MAPPING = "gpu-mapping"
    GPU_OOM = "gpu-oom"
    HOST_OOM = "host-oom"
    SHM_EXHAUSTED = "shm-exhausted"
    OPEN_FILES = "open-files"
    GPU_HARDWARE = "gpu-hardware"
    NODE_FAILURE = "node-failure"
    CUDA_ERROR = "cuda-error"
    NATIVE_CRASH = "native-crash"
    USER_ERROR = "user-error"
    ENVIRONMENT = "environment"
    DISK_FULL = "disk-full"
    CHECKPOINT_CORRUPT = "checkpoint-corrupt"
    DID_NOT_RESUME = "did-not-resume"
    NUMERICS = "numerics"
    WALLTIME = "walltime"
    PREEMPTED = "preempted"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"


# Ends that are no fault of the job's.
FROM_OUTSIDE = frozenset({Cause.WALLTIME, Cause.PREEMPTED, Cause.CANCELLED})
