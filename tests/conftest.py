import gc
import os
import shutil
import signal
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if mark := item.get_closest_marker("slow_if_emulated"):
            # Or `-k emulated` would find its name on the other devices' cases too.
            item.own_markers.remove(mark)
            if "emulated" in item.name:
                item.add_marker("slow")


def pytest_collection_finish():
    """What exists by now stays to the end, so the collector need not walk it again and again."""
    gc.freeze()


def _fail_if_skipped_in_ci(report):
    """CI installs all that the tests need but a GPU, so any other skip would hide a gap."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Only tests marked gpu may skip in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


@pytest.fixture(autouse=True)
def brief_probes(request, monkeypatch):
    """Without a card, no test depends on how well a rate is measured."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("ntransformer.hardware.probes.PROBE_SECONDS", 0.001)


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the public test files in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def llama_tool():
    def find(name):
        path = shutil.which(name)
        if path is None:
            pytest.skip(f"needs llama.cpp's {name} on PATH")
        return Path(path)

    return find
