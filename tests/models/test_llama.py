"""A converted Llama 3.1 against the logits that transformers gave the checkpoint."""

import numpy as np
import pytest

import ntransformer
from ntransformer.devices.cuda.presence import NoGpuError, check_driver
from ntransformer.formats.convert.converter import convert
from tests.models.checkpoints import DATA, LLAMA31, copy_checkpoint
from tests.models.forward import forward

# The logits have a spread of 2. Rounding Q, K and V to F16 moves them by about 0.01.
TOLERANCE = 0.04


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        try:
            check_driver()
        except NoGpuError:
            pytest.skip("needs an NVIDIA GPU")
    return request.param


@pytest.fixture(scope="module")
def reference():
    return dict(np.load(DATA / "llama31_logits.npz"))


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return convert(LLAMA31, tmp_path_factory.mktemp("llama31") / "model.gguf", "f32")


def variant(tmp_path, rope_scaling):
    folder = copy_checkpoint(tmp_path / "checkpoint", rope_scaling=rope_scaling)
    return convert(folder, tmp_path / "model.gguf", "f32")


def engine_logits(path, device, tokens, positions):
    tokens = tokens[: max(positions) + 1].tolist()
    with ntransformer.load(path, device=device, ctx_size=len(tokens) + 20) as model:
        return model.logits(tokens)[positions]


def test_the_converted_file_holds_the_same_model(scaled, reference):
    logits, _ = forward(scaled, reference["tokens"], reference["positions"])
    # transformers rounds its angles to F32, which shows after thousands of positions.
    np.testing.assert_allclose(logits, reference["logits"], rtol=0, atol=0.005)


def test_logits_match_beyond_the_original_context(scaled, reference, device):
    assert (reference["positions"] > 8192).sum() >= 10
    logits = engine_logits(scaled, device, reference["tokens"], reference["positions"])
    np.testing.assert_allclose(logits, reference["logits"], rtol=0, atol=TOLERANCE)


def test_without_rope_factors_every_far_position_would_fail(tmp_path, reference):
    far = reference["positions"] >= 2048
    logits, _ = forward(variant(tmp_path, None), reference["tokens"], reference["positions"][far])
    assert np.abs(logits - reference["logits"][far]).max(axis=1).min() > 10 * TOLERANCE


def test_linear_scaling_matches(tmp_path, reference, device):
    path = variant(tmp_path, {"type": "linear", "factor": float(reference["linear_factor"])})
    logits = engine_logits(path, device, reference["tokens"], reference["linear_positions"])
    np.testing.assert_allclose(logits, reference["linear_logits"], rtol=0, atol=TOLERANCE)
