"""Draft heads that are absent, apart from their model, or broken."""

from dataclasses import replace

import pytest

from ntransformer.errors import ModelError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.quant import F16
from ntransformer.models import add_draft_head, draft_head_tensors, trace
from ntransformer.program.ops import matrices
from tests.models.forward import tensor_bytes
from tests.support.tiny import WITH_HEADS, write_tiny


@pytest.fixture
def tiny(tmp_path):
    def make(family="qwen35", head=True):
        sizes = {"width": 64, "ffn": 64, "expert_ffn": 32, "heads": 2, "kv_heads": 1}
        return open_model(write_tiny(tmp_path / f"{head}.gguf", family=family, head=head, **sizes))

    return make


def headed(metadata, tensors):
    spec, program = trace(metadata, tensors)
    assert draft_head_tensors(spec, tensors)
    return add_draft_head(program, metadata, tensors)


@pytest.mark.parametrize("family", WITH_HEADS)
def test_a_model_is_traced_the_same_with_its_head_or_without(tiny, family):
    whole, absent = tiny(family), tiny(family, "absent")
    spec, program = trace(whole.metadata, whole.tensors)
    trunk = {name: whole.tensors[name] for name in absent.tensors}
    assert trace(absent.metadata, trunk) == (spec, program)
    assert draft_head_tensors(spec, absent.tensors) == {}


@pytest.mark.parametrize("family", WITH_HEADS)
def test_a_side_file_holds_the_same_head(tiny, family):
    whole, side = tiny(family), tiny(family, "side")
    spec = trace(whole.metadata, whole.tensors)[0]
    head = draft_head_tensors(spec, side.tensors)
    assert head.keys() == draft_head_tensors(spec, whole.tensors).keys()
    assert all((tensor_bytes(side, name) == tensor_bytes(whole, name)).all() for name in head)


def test_a_head_that_is_not_declared_is_refused(tiny):
    with pytest.raises(ModelError, match=r"does not use.*blk\.2\."):
        trace(tiny(head=False).metadata, tiny().tensors)


def test_a_family_without_heads_has_none(tiny):
    file = tiny()
    spec = replace(trace(file.metadata, file.tensors)[0], architecture="qwen3")
    assert draft_head_tensors(spec, file.tensors) == {}


def test_of_two_prediction_layers_the_first_is_used(tiny):
    file = tiny()
    metadata = file.metadata | {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 2}
    second = {n.replace("blk.2.", "blk.3."): t for n, t in file.tensors.items() if "blk.2." in n}
    assert headed(metadata, file.tensors | second) == headed(file.metadata, file.tensors)


def test_a_head_borrows_what_it_lacks_from_its_model(tiny):
    file = tiny("glm4moe")
    optional = ("embed_tokens", "shared_head_norm", "shared_head_head")
    tensors = {n: t for n, t in file.tensors.items() if n.split(".")[-2] not in optional}
    program = headed(file.metadata, tensors)
    assert [table.name for table in program.tables] == ["token_embd.weight"]
    assert matrices(program.draft.ops[-1]) == (tensors["output.weight"],)
    assert program.draft.ops[-4].norm.weight == tensors["output_norm.weight"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("nextn.eh_proj", None, "no tensor"),
        ("nextn.hnorm", None, "no tensor"),
        ("attn_k", None, "no tensor"),
        ("ffn_up_exps", None, "no tensor"),
        ("nextn.eh_proj", {"shape": (64, 64)}, "is 64 x 64, but .* imply 64 x 128"),
        ("nextn.embed_tokens", {"shape": (299, 64)}, "imply 300 x 64"),
        ("nextn.shared_head_head", {"shape": (299, 64)}, "imply 300 x 64"),
        ("nextn.enorm", {"type": F16}, "must be F32"),
    ],
)
def test_a_broken_head_is_named_and_its_model_still_traces(tiny, name, change, message):
    file, name = tiny("glm4moe"), f"blk.2.{name}.weight"
    tensors = dict(file.tensors)
    tensor = tensors.pop(name)
    if change:
        tensors[name] = replace(tensor, **change)
    assert trace(file.metadata, tensors) == trace(file.metadata, file.tensors)
    with pytest.raises(ModelError, match=f"draft head .* cannot be used.*{message}") as caught:
        headed(file.metadata, tensors)
    assert name in str(caught.value)


def test_a_head_with_an_unknown_tensor_is_refused(tiny):
    file = tiny()
    extra = {"blk.2.nextn.hc_head_norm.weight": file.tensors["output_norm.weight"]}
    with pytest.raises(ModelError, match=r"draft head .* does not use.*hc_head_norm"):
        headed(file.metadata, file.tensors | extra)
