import pytest

from guarded_run.daemon import rounds
from tests.daemon.office import Office


@pytest.fixture
def office(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "_LATE_ARRIVAL", 0)
    monkeypatch.setattr(rounds, "_AFTER_REFUSAL", 0)
    office = Office(tmp_path, monkeypatch)
    office.submit()
    return office
