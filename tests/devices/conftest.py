import zlib

import numpy as np
import pytest

from tests.support.devices import Rig, Target, targets


def pytest_generate_tests(metafunc):
    """A test that takes `rig` runs on every device, unless it names its own targets."""
    named = any(
        mark.args[0] == "target" for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "rig" in metafunc.fixturenames and not named:
        metafunc.parametrize("target", targets())


@pytest.fixture(scope="session")
def real_gpu():
    """Shared, because a context and its modules take longer to make than a test takes to run."""
    device = Target("gpu").open()
    yield device
    device.close()


@pytest.fixture
def rig(target, request):
    shared = target.kind == "gpu"
    rig = Rig(target, request.getfixturevalue("real_gpu") if shared else target.open())
    yield rig
    rig.close()
    if not shared:
        rig.device.close()


@pytest.fixture
def rng(request):
    """Gives a case the same data on every device, and other data than the next case."""
    case = getattr(request.node, "callspec", None)
    parameters = [item for item in (case.params.items() if case else ()) if item[0] != "target"]
    return np.random.default_rng(zlib.crc32(repr((request.node.originalname, parameters)).encode()))
