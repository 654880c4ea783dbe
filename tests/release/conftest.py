from tests.cli.conftest import cache_home, cli, tiny  # noqa: F401 - fixtures
from tests.sources.mock_hub import hub  # noqa: F401 - a fixture
