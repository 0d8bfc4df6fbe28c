import pytest

from tests.plugins.rig import Network


@pytest.fixture(scope="module")
def network():
    with Network() as network:
        yield network


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("plugins"):
        report.outcome, report.longrepr = "failed", f"a plugin's test may not be skipped: {report.longrepr}"
    return report
