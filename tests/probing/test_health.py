import pytest

from guarded_run.probing import gpus, health
from guarded_run.probing.gpus import Reading


@pytest.mark.parametrize(
    ("second", "expected", "fault"),
    [
        ({}, 2, None),
        ({"ecc_errors": 3}, 2, None),
        ({}, 4, "only 2 of 4 GPUs are present"),
        ({"lost": True}, None, "GPU 1 has fallen off the bus"),
        ({"ecc_errors": 1, "remap_pending": True}, 2, "GPU 1 has uncorrected ECC errors and needs a reset"),
    ],
)
def test_gpu_faults(monkeypatch, tmp_path, second, expected, fault):
    monkeypatch.setattr(gpus, "readings", lambda: [Reading(index=0), Reading(index=1, **second)])
    assert health.node_fault(tmp_path, expected) == fault


def test_rdma_counters_are_read_in_bytes(monkeypatch, tmp_path):
    for name, value in [
        ("mlx5_0/ports/1/counters/port_xmit_data", 10),
        ("efa_0/ports/1/hw_counters/rx_bytes", 2),
    ]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(gpus, "_RDMA_PORTS", tmp_path)
    assert gpus.rdma_bytes() == 42
