import functools
from types import SimpleNamespace

import numpy as np
import pytest

from ntransformer.devices.cuda import presence
from ntransformer.devices.cuda.gpu import Memory
from ntransformer.formats.convert.converter import convert
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware import machine, probes
from tests.cli.conftest import cache_home, cli  # noqa: F401 - fixtures
from tests.devices.conftest import real_gpu, rig  # noqa: F401 - fixtures
from tests.emulation import EmulatedGpu, find_compiler
from tests.models.programs import merge_tensors
from tests.models.recorded import RECORDED, restore
from tests.models.seeded import LOGITS, MERGED, recipes, write_checkpoint


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Gives a family's GGUF, its tokens and the logits that transformers gave them."""
    root, stored, known = tmp_path_factory.mktemp("families"), dict(np.load(LOGITS)), recipes()

    @functools.cache
    def make(name):
        path = root / f"{name}.gguf"
        if name in MERGED:
            name, *merge = MERGED[name]
            merge_tensors(make(name).file, path, *merge)
        else:
            convert(write_checkpoint(root / name, known[name]), path, "f32")
        tokens = stored[f"{name}.tokens"].tolist()
        return SimpleNamespace(path=path, file=open_model(path), tokens=tokens, logits=stored[name])

    return make


@pytest.fixture(scope="session")
def by_llama_cpp(converted, tmp_path_factory):
    """Gives a family's GGUF as llama.cpp 1.0 converted it, and what that made of its tokens."""
    root, stored = tmp_path_factory.mktemp("llama_cpp"), dict(np.load(RECORDED))

    @functools.cache
    def make(name, form="whole"):
        ours, path = converted(name), root / f"{'mtp' if form == 'side' else form}-{name}.gguf"
        restore(path, stored[f"{name}.{form}"], ours.file)
        results = {key: stored[f"{name}.{key}"] for key in ("logits", "head", "greedy")}
        file, digest = open_model(path), stored[f"{name}.{form}.digest"]
        return SimpleNamespace(path=path, file=file, tokens=ours.tokens, digest=digest, **results)

    return make


class Card(EmulatedGpu):
    def memory(self):
        return Memory(free=1 << 30, total=2 << 30, context=0)


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def any_device(request, monkeypatch, tmp_path_factory):
    """What to pass as `device`. The machine is measured only briefly, into a cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / request.param))
    monkeypatch.setattr(machine, "PROBE_BYTES", 1 << 18)
    monkeypatch.setattr(probes, "PROBE_SECONDS", 0.001)
    if request.param == "emulated":
        if not find_compiler():
            pytest.skip("the emulated GPU needs g++")
        monkeypatch.setattr(presence, "check_driver", lambda: None)
        monkeypatch.setattr("ntransformer.devices.cuda.driver.Driver", lambda *_: Card())
    elif request.param == "gpu":
        try:
            presence.check_driver()
        except presence.NoGpuError:
            pytest.skip("needs an NVIDIA GPU")
    return "cpu" if request.param == "cpu" else "cuda"
