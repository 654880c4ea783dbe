import pytest

from tests.cli.conftest import cli  # noqa: F401 - a fixture
from tests.engine.conftest import cache_home  # noqa: F401 - a fixture
from tests.server.live import serving, write_model


@pytest.fixture(scope="session")
def path(tmp_path_factory, cache_home):  # noqa: F811
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="module")
def live(path):
    with serving(path) as server:
        yield server
