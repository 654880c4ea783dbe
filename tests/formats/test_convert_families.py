"""What `convert` does beyond Llama. tests/models holds the results against transformers."""

import json

import numpy as np
import pytest

from ntransformer.errors import ModelError
from ntransformer.formats.convert.converter import convert
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.program.ops import Route
from tests.models.checkpoints import edit_json
from tests.models.forward import tensor_bytes
from tests.models.programs import program_of, with_head
from tests.models.seeded import recipes, write_checkpoint


def checkpoint(tmp_path, name, **config):
    folder = write_checkpoint(tmp_path / "checkpoint", recipes()[name])
    edit_json(folder / "config.json", **config)
    return folder


def converted(folder, type="f32", name="out.gguf"):
    return open_model(convert(folder, folder.parent / name, type))


@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-mxfp4", "granitemoe-shared", "qwen35"])
def test_small_pieces_give_the_same_tensors(tmp_path, monkeypatch, name):
    folder = checkpoint(tmp_path, name)
    whole = converted(folder)
    monkeypatch.setattr("ntransformer.formats.convert.converter._PIECE_VALUES", 1500)
    assert converted(folder, name="pieces").paths[0].read_bytes() == whole.paths[0].read_bytes()


def test_mxfp4_experts_stay_as_they_are_whatever_the_type(tmp_path):
    folder = checkpoint(tmp_path, "gpt-oss-mxfp4")
    exact, small = converted(folder), converted(folder, "q4_0", "small")
    stacks = [name for name in small.tensors if name.endswith("_exps.weight")]
    assert {small.tensors[name].type.name for name in stacks} == {"MXFP4"}
    assert all(np.array_equal(tensor_bytes(small, n), tensor_bytes(exact, n)) for n in stacks)
    assert small.tensors["blk.0.attn_q.weight"].type.name == "Q4_0"


def test_routers_and_convolutions_are_never_quantized(tmp_path):
    model = converted(checkpoint(tmp_path, "qwen35moe"), "q8_0")
    roles = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "ffn_up_exps", "ssm_out")
    types = [model.tensors[f"blk.0.{role}.weight"].type.name for role in roles]
    assert types == ["F32", "F32", "F32", "Q8_0", "Q8_0"]
    assert model.metadata["tokenizer.ggml.eos_token_id"] == 261


@pytest.mark.parametrize(("name", "head"), [("qwen35", "mtp."), ("glm4moe", "model.layers.2.")])
def test_a_head_that_only_the_configuration_names_is_left_out(tmp_path, name, head):
    recipe = recipes()[name]
    recipe["tensors"] = {n: sizes for n, sizes in recipe["tensors"].items() if head not in n}
    model = converted(write_checkpoint(tmp_path / "checkpoint", recipe))
    assert not [key for key in (*model.metadata, *model.tensors) if "nextn" in key]
    assert program_of(model).ops


def test_a_head_with_a_tensor_missing_is_named(tmp_path):
    recipe = recipes()["qwen35"]
    del recipe["tensors"]["mtp.pre_fc_norm_hidden.weight"]
    with pytest.raises(ModelError, match=r"no tensor mtp\.pre_fc_norm_hidden\.weight"):
        converted(write_checkpoint(tmp_path / "checkpoint", recipe))


def test_a_head_keeps_its_own_tables_and_a_second_head_is_left_out(tmp_path):
    recipe = recipes()["glm4moe"]
    tensors = recipe["tensors"]
    tensors |= {
        f"model.layers.2.{n}.weight": [264, 64] for n in ("embed_tokens", "shared_head.head")
    }
    tensors |= {n.replace("layers.2.", "layers.3."): s for n, s in tensors.items() if "s.2." in n}
    model = converted(write_checkpoint(tmp_path / "checkpoint", recipe))
    assert model.metadata["glm4moe.block_count"] == 3
    program = with_head(model)
    assert program.tables[1].name == "blk.2.nextn.embed_tokens.weight"
    assert program.draft.ops[-1].weights[0].name == "blk.2.nextn.shared_head_head.weight"


def test_a_window_that_is_switched_off_is_left_out(tmp_path):
    folder = checkpoint(tmp_path, "qwen2", sliding_window=8, max_window_layers=0, layer_types=None)
    assert {state.window for state in program_of(converted(folder)).states} == {None}
    edit_json(folder / "config.json", use_sliding_window=True, max_window_layers=1)
    assert [state.window for state in program_of(converted(folder, name="on")).states] == [None, 8]


def test_qwen3_may_leave_its_weights_unnormalized(tmp_path):
    program = program_of(converted(checkpoint(tmp_path, "qwen3moe", norm_topk_prob=False)))
    assert {op.normalized for op in program.ops if isinstance(op, Route)} == {False}


# As the families' own tokenizer.json files spell them.
QWEN35_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_OSS_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(
    ("name", "split", "pre"),
    [
        ("qwen35", QWEN35_SPLIT, "qwen35"),
        ("gpt-oss", GPT_OSS_SPLIT, "gpt-4o"),
        ("glm4moe", None, "glm4"),
    ],
    ids=["qwen35", "gpt-oss", "glm4moe"],
)
def test_each_split_gets_its_name(tmp_path, name, split, pre):
    folder = checkpoint(tmp_path, name)
    steps = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]
    if split:
        steps["pretokenizers"][0]["pattern"]["Regex"] = split
    edit_json(folder / "tokenizer.json", pre_tokenizer=steps)
    assert converted(folder).metadata["tokenizer.ggml.pre"] == pre


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("deepseek2", {"rope_interleave": False}, "rope_interleave is False; supported: True"),
        ("qwen4exp", {"output_gate_type": "silu"}, "output_gate_type other than sigmoid"),
        ("glm4moe", {"n_routed_experts": 9}, r"mlp\.gate\.weight is \(8, 64\)"),
        ("qwen3moe", {"mlp_only_layers": [0]}, r"mlp_only_layers is \[0\]"),
        ("qwen3", {"text_config": {"model_type": "mistral4"}}, "model_type is 'mistral4'"),
        ("qwen3", {"text_config": 3}, "text_config is not an object"),
        ("qwen3", {"quantization_config": {"quant_method": "mxfp4"}}, "already quantized"),
        ("qwen35", {"linear_value_head_dim": 64}, "linear_value_head_dim is 64"),
        ("qwen35", {"layer_types": ["mamba"] * 3}, "layers of the type 'mamba'"),
        ("qwen35", {"layer_types": ["full_attention"] * 2 + ["linear_attention"]}, "even interv"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit is 5"),
        ("gpt-oss", {"rope_scaling": {"truncate": True}}, "truncate is True"),
        ("gpt-oss", {"quantization_config": {"quant_method": "mxfp4"}}, "no tensor .*_blocks"),
    ],
)
def test_an_unsupported_configuration_is_named(tmp_path, name, config, message):
    with pytest.raises(ModelError, match=message):
        converted(checkpoint(tmp_path, name, **config))
