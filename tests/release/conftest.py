from tests.cli.conftest import cache_home, cli, tiny  # noqa: F401 - fixtures
