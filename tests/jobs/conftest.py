from tests.cli.conftest import cli  # noqa: F401 - a fixture
from tests.engine.conftest import cache_home  # noqa: F401 - a fixture
from tests.server.conftest import path  # noqa: F401 - a fixture
