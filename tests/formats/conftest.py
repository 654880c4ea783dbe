from tests.formats.mock_hub import hub  # noqa: F401 - a fixture
