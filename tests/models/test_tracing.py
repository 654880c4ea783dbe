from dataclasses import replace

import numpy as np
import pytest

from ntransformer.errors import ModelError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.quant import F16, F32
from ntransformer.formats.synth.shapes import describe
from ntransformer.formats.tensor import Tensor
from ntransformer.models import trace
from ntransformer.program.ops import Embed, Linear
from tests.support.tiny import write_tiny


@pytest.fixture
def parts(tmp_path):
    model = open_model(write_tiny(tmp_path / "tiny.gguf", rope_factors=True))
    return dict(model.metadata), dict(model.tensors)


def test_the_70b_traces_to_two_groups_a_layer_and_a_head():
    model = describe("llama-70b", "q4_k_m")
    spec, program = trace(model.metadata, model.tensors)
    assert (spec.layers, spec.width, spec.kv_heads, spec.head_size) == (80, 8192, 8, 128)
    assert [group.kind for group in program.groups] == ["attention", "ffn"] * 80 + ["head"]


def test_without_an_output_tensor_the_embedding_is_the_head(parts):
    metadata, tensors = parts
    del tensors["output.weight"]
    ops = trace(metadata, tensors)[1].ops
    assert isinstance(ops[0], Embed)
    assert isinstance(ops[-1], Linear)
    assert ops[-1].weights == (ops[0].table,)


def test_integer_keys_of_other_widths_give_the_same_spec(tmp_path, parts):
    keys = {"llama.block_count": np.uint64(2), "llama.attention.head_count": np.int16(4)}
    model = open_model(write_tiny(tmp_path / "wide.gguf", metadata=keys))
    assert trace(model.metadata, model.tensors)[0] == trace(*parts)[0]


def test_an_unused_tensor_is_refused(parts):
    metadata, tensors = parts
    tensors["blk.0.ffn_up.bias"] = Tensor("blk.0.ffn_up.bias", F32, (512,))
    with pytest.raises(ModelError, match=r"does not use.*blk\.0\.ffn_up\.bias"):
        trace(metadata, tensors)


def test_a_missing_tensor_is_named(parts):
    metadata, tensors = parts
    del tensors["blk.1.ffn_up.weight"]
    with pytest.raises(ModelError, match=r"no tensor blk\.1\.ffn_up\.weight"):
        trace(metadata, tensors)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("blk.0.attn_k.weight", {"shape": (256, 256)}, "is 256 x 256, but .* imply 128 x 256"),
        ("blk.1.ffn_down.weight", {"shape": (512, 256)}, "is 512 x 256, but .* imply 256 x 512"),
        ("output.weight", {"shape": (299, 256)}, "imply 300 x 256"),
        ("token_embd.weight", {"shape": (0, 256)}, "is 0 x 256"),
        ("rope_freqs.weight", {"shape": (64,)}, "is 64, but .* imply 32"),
        ("output_norm.weight", {"type": F16}, "must be F32"),
    ],
)
def test_a_tensor_of_the_wrong_form_is_named(parts, name, change, message):
    metadata, tensors = parts
    tensors[name] = replace(tensors[name], **change)
    with pytest.raises(ModelError, match=f"{name} .*{message}"):
        trace(metadata, tensors)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", "'mamba'. Supported architectures: .*llama"),
        ("llama.embedding_length", None, "embedding_length is missing"),
        ("llama.block_count", "two", "block_count is 'two'"),
        ("llama.block_count", 1 << 40, "layers"),
        ("llama.attention.head_count", np.array([4.5, 4]), "head_count is array"),
        ("llama.attention.head_count_kv", 3, "4 heads over 3 KV heads"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        ("llama.rope.scaling.type", "longrope", "not supported: it has RoPE scaling 'longrope'"),
        ("llama.expert_count", 8, "expert_used_count is missing"),
    ],
)
def test_bad_settings_are_named(parts, key, value, message):
    metadata, tensors = parts
    with pytest.raises(ModelError, match=message):
        trace(metadata | {key: value}, tensors)
