import os
import subprocess
import sys
from pathlib import Path

import pytest

import ntransformer
from tests.engine.conftest import cache_home  # noqa: F401 - a fixture
from tests.support.tiny import write_tiny


class Command:
    """Runs the real program in a process of its own."""

    def start(self, *arguments, env=None, **streams):
        source = str(Path(ntransformer.__file__).parents[1])
        paths = os.pathsep.join([source, *filter(None, [os.environ.get("PYTHONPATH")])])
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        words = [each if isinstance(each, bytes) else str(each) for each in arguments]
        return subprocess.Popen(
            [sys.executable, "-m", "ntransformer", *words],
            env=os.environ | {"PYTHONPATH": paths} | (env or {}),
            **(pipes | streams),
        )

    def __call__(self, *arguments, stdin="", status=0, env=None, timeout=120):
        """Returns stdout and the lines of stderr."""
        with self.start(*arguments, env=env) as process:
            try:
                out, err = process.communicate(stdin.encode(), timeout)
            finally:
                process.kill()
        assert process.returncode == status, err.decode(errors="replace")
        return out.decode(), err.decode().splitlines()


@pytest.fixture(scope="session")
def cli(cache_home):  # noqa: F811
    return Command()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model") / "tiny.gguf", context=65536)


@pytest.fixture(scope="session")
def on_cpu(tiny):
    return "-m", tiny, "--device", "cpu", "--threads", "1"
