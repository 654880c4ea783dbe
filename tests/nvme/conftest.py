import numpy as np
import pytest

from tests.engine.conftest import cache_home  # noqa: F401 - a fixture
from tests.support.devices import Target


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    """Two shards, neither a whole number of blocks."""
    folder, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for name, size in (("a", (9 << 20) + 1234), ("b", 70_001)):
        (folder / name).write_bytes(rng.bytes(size))
    return folder / "a", folder / "b"


@pytest.fixture(scope="session")
def open_gpu(tmp_path_factory):
    """A real card keeps its context and its compiled kernels from one test to the next."""
    cache, held = tmp_path_factory.mktemp("kernels"), []

    def open_device(kind):
        if kind == "emulated":
            return Target(kind).open()
        from ntransformer.devices.cuda.device import CudaDevice
        from ntransformer.devices.cuda.driver import Driver

        if not held:
            held.append(Target(kind).open())
        return CudaDevice(Driver(0, cache))

    open_device.cache = cache
    yield open_device
    for device in held:
        device.close()
