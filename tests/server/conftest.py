import pytest

from tests.cli.conftest import cli  # noqa: F401 - a fixture
from tests.engine.conftest import cache_home  # noqa: F401 - a fixture
from tests.server.live import serving, write_model
from tests.server.several import answer_of, write_small


@pytest.fixture(scope="session")
def path(tmp_path_factory, cache_home):  # noqa: F811
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="module")
def live(path):
    with serving(path) as server:
        yield server


@pytest.fixture(scope="session")
def paths(tmp_path_factory, cache_home):  # noqa: F811
    folder = tmp_path_factory.mktemp("several")
    return [write_small(folder / f"{name}.gguf", seed) for seed, name in enumerate("abc")]


@pytest.fixture(scope="session")
def answers(paths):
    answers = {path.stem: answer_of(path) for path in paths}
    assert len(set(answers.values())) == len(paths)
    return answers
