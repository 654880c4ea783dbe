import shutil
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the public test files in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def llama_tool():
    def find(name):
        path = shutil.which(name)
        if path is None:
            pytest.skip(f"needs llama.cpp's {name} on PATH")
        return Path(path)

    return find
