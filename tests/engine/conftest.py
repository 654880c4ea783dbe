import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    """Keeps rates measured under a test's load out of the user's cache. Downloads stay shared."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(usual / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def every_draft_is_loaded(monkeypatch):
    """Whether a tiny model's draft would pay is a matter of chance timings."""
    monkeypatch.setattr("ntransformer.planning.planner.objection", lambda *_: None)
