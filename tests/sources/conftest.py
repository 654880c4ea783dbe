import logging

import pytest

from ntransformer.cli.main import run
from ntransformer.sources import download, ollama
from tests.cli.conftest import cache_home, cli  # noqa: F401 - fixtures
from tests.sources.mock_hub import hub  # noqa: F401 - a fixture


@pytest.fixture
def command(hub, tmp_path, monkeypatch, capsys):  # noqa: F811
    """Runs in this process, which alone knows the mock hub, with a home that starts empty."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama, "STORES", ollama.STORES[:1])
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    logger = logging.getLogger("ntransformer")
    handlers, level = logger.handlers, logger.level

    def command(*words, status=0):
        """Returns stdout and stderr."""
        ended, streams = run(list(map(str, words))), capsys.readouterr()
        assert ended == status, streams.err
        return streams

    yield command
    logger.handlers = handlers
    logger.setLevel(level)
