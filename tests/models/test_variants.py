"""Settings and tensors that only some files have, and the variants that are refused."""

import math
from dataclasses import replace

import numpy as np
import pytest

from ntransformer.errors import ModelError
from ntransformer.formats.synth.shapes import describe
from ntransformer.models import trace
from ntransformer.program import ops
from ntransformer.program.states import DeltaState, History


@pytest.fixture
def traced(converted):
    def run(name, settings=None, tensors=None):
        """None removes a setting."""
        file = converted(name).file
        prefix = file.metadata["general.architecture"]
        changed = file.metadata | {f"{prefix}.{k}": v for k, v in (settings or {}).items()}
        metadata = {key: value for key, value in changed.items() if value is not None}
        return trace(metadata, tensors or file.tensors)

    return run


def kinds(program, group):
    return " ".join(type(program.ops[index]).__name__ for index in group.ops)


def first(program, kind):
    return next(op for op in program.ops if isinstance(op, kind))


def test_the_shared_expert_lies_between_the_route_and_the_routed_ones(traced):
    program = traced("qwen35moe")[1]
    assert [group.kind for group in program.groups] == ["attention", "experts"] * 3 + ["head"]
    assert (
        kinds(program, program.groups[1])
        == "Linear Route Linear Linear Linear Experts CombineExperts"
    )
    assert kinds(program, program.groups[2]) == "Linear Convolve DeltaRule Linear"
    assert program.recurrents == (History(10 * 32, 3), DeltaState(6, 32)) * 2


def test_routes_are_counted_without_the_dense_layers(traced):
    program = traced("glm4moe")[1]
    assert [group.kind for group in program.groups[1::2]] == ["ffn", "experts"]
    assert [op.layer for op in program.experts] == [0]


def test_families_that_rotate_neighbours_need_no_qk_norm(traced):
    for name in ("mixtral", "granite"):
        assert not any(isinstance(op, ops.QkNorm) for op in traced(name)[1].ops)


def test_recurrent_layers_may_be_listed(traced):
    listed = {"attention.recurrent_layers": np.array([1, 1, 0, 0], bool)}
    assert traced("qwen35", listed | {"full_attention_interval": 4}) == traced("qwen35")


def test_the_shared_gate_may_be_stored_as_a_matrix(converted, traced):
    tensors = {
        name: replace(tensor, shape=(1, tensor.columns)) if "inp_shexp" in name else tensor
        for name, tensor in converted("qwen35moe").file.tensors.items()
    }
    assert traced("qwen35moe", {}, tensors) == traced("qwen35moe")


def test_glm_files_that_do_not_name_their_gating_use_the_sigmoid(traced):
    assert traced("glm4moe", {"expert_gating_func": None}) == traced("glm4moe")


def test_ministral_3_scales_its_queries_past_its_original_context(traced):
    spec, program = traced("mistral3")
    op = first(program, ops.Attention)
    assert (spec.context, op.period, op.growth) == (2048, 512, pytest.approx(0.1))


def test_yarn_attn_factor_counts_only_in_files_of_the_first_converter(converted, traced):
    def magnitude(settings, **general):
        file, prefixed = (
            converted("qwen2").file,
            {f"qwen2.rope.scaling.{k}": v for k, v in settings.items()},
        )
        program = trace(file.metadata | prefixed | general, file.tensors)[1]
        return first(program, ops.RopeTable).rope.magnitude

    stated, usual = {"yarn_attn_factor": 0.878}, pytest.approx(1.139, abs=1e-3)
    released = stated | {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0}
    assert magnitude(stated) == magnitude(released, **{"general.size_label": "8B"}) == usual
    assert magnitude(released) == 0.878
    assert magnitude({"attn_factor": 0.878}) == pytest.approx(1.0, abs=1e-3)


def test_yarn_extends_a_context_that_was_left_as_it_was(traced):
    assert traced("qwen2", {"context_length": 640})[0].context == 4 * 512


def test_the_real_settings_of_gpt_oss():
    model = describe("gpt-oss-120b", "mxfp4")
    program = trace(model.metadata, model.tensors)[1]
    assert [state.window for state in program.states] == [128, None] * 18
    rope = first(program, ops.RopeTable).rope
    assert rope.ramp == pytest.approx((8.0928, 17.398), abs=1e-3)
    assert (rope.scale, rope.magnitude) == (1 / 32, 1 + 0.1 * math.log(32))


def test_a_file_with_a_tensor_for_each_expert_is_refused(converted, traced):
    tensors = {
        name.replace("_exps", ".0"): tensor
        for name, tensor in converted("mixtral").file.tensors.items()
    }
    with pytest.raises(ModelError, match=r"a tensor for each expert.*before April 2024"):
        traced("mixtral", {}, tensors)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3moe", {"expert_count": 513}, r"513 experts \(the limit is 512"),
        ("qwen3moe", {"expert_used_count": 17}, r"17 experts for each token \(the limit is 16"),
        ("qwen3moe", {"expert_used_count": 9}, "9 experts for each token, out of 8"),
        ("qwen3moe", {"expert_count": 4}, "ffn_gate_inp.weight is 8 x 64, but .* 4 x 64"),
        ("qwen3moe", {"expert_weights_norm": "yes"}, "'yes', where true or false"),
        ("glm4moe", {"expert_group_count": 3}, "chosen from 3 of 3 groups"),
        ("glm4moe", {"expert_gating_func": 4}, "gating function 4"),
        ("glm4moe", {"nextn_predict_layers": 3}, "only layers that predict"),
        ("qwen35", {"ssm.state_size": 48}, "DeltaNet heads 48 wide"),
        ("qwen35", {"ssm.inner_size": 384}, "keys and values of different widths"),
        ("qwen35", {"ssm.group_count": 4}, "6 DeltaNet heads over 4"),
        ("qwen35", {"ssm.conv_kernel": 9}, "9 taps"),
        ("qwen35", {"attention.recurrent_layers": np.ones(1, bool)}, "a flag for each layer"),
        ("granite", {"rope.scaling.finetuned": False}, "attention without RoPE"),
        ("granite", {"logit_scale": None}, "logit_scale is missing"),
        ("gpt-oss", {"attention.sliding_window": None}, "sliding_window is missing"),
        ("qwen2", {"rope.freq_base": 1.0}, "YaRN with a base of 1"),
    ],
)
def test_an_unsupported_variant_is_named(traced, name, settings, message):
    with pytest.raises(ModelError, match=message):
        traced(name, settings)
