from tests.cli.conftest import cache_home, cli  # noqa: F401 - fixtures
from tests.sources.mock_hub import hub  # noqa: F401 - a fixture
