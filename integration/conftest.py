import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A skip would hide a missing launcher or scheduler."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report
