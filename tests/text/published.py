"""Chat templates as their makers publish them, each with a vocabulary of its family's markers."""

import re
from functools import cache
from pathlib import Path

import pytest

from ntransformer.engine.prompts import Prompter
from tests.conftest import SHARED
from tests.text.replies import families

FETCHED = Path(__file__).resolve().parents[2] / ".tools" / "templates"

IN_SHARED = {
    "GLM-4.6": families.GLM_46,
    "HuggingFaceTB-SmolLM3-3B": families.QWEN,
    "Qwen-Qwen2.5-7B-Instruct": families.QWEN,
    "Qwen-Qwen3-0.6B": families.QWEN,
    "Qwen3-Coder": families.CODER,
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": families.R1,
    "ibm-granite-granite-3.3-2B-Instruct": families.GRANITE,
    "meta-llama-Llama-3.1-8B-Instruct": families.LLAMA,
    "meta-llama-Llama-3.3-70B-Instruct": families.LLAMA,
    "mistralai-Mistral-Nemo-Instruct-2407": families.NEMO,
    "openai-gpt-oss-120b": families.HARMONY,
}
IN_LLAMA_CPP = {
    "Bielik-11B-v3.0-Instruct": families.QWEN,
    "GLM-4.7-Flash": families.GLM_47,
    "Kimi-K2-Instruct": families.KIMI,
    "Kimi-K2-Thinking": families.KIMI,
    "Mistral-Small-3.2-24B-Instruct-2506": families.SMALL,
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": families.QWEN,
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": families.QWEN,
    "Qwen-QwQ-32B": families.QWEN,
    "Qwen3.5-4B": families.CODER,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": families.R1,
    "deepseek-ai-DeepSeek-V3.1": families.V31,
    "google-gemma-4-31B-it": families.GEMMA,
    "ibm-granite-granite-4.0": families.GRANITE_4,
    "ibm-granite-granite-4.1": families.GRANITE_4,
    "llama-cpp-deepseek-r1": families.R1,
    "meetkai-functionary-medium-v3.1": families.FUNCTIONARY,
    "meetkai-functionary-medium-v3.2": families.RECIPIENTS,
    "meta-llama-Llama-3.2-3B-Instruct": families.LLAMA,
    "mistralai-Ministral-3-14B-Reasoning-2512": families.MINISTRAL,
    "muse-glimmer": families.MUSE,
    "thinkingmachines-Inkling-2-Small": families.INKLING,
    "unsloth-mistral-Devstral-Small-2507": families.MINISTRAL,
}

_KEY = "tokenizer.chat_template"
_CONTROL = re.compile(r"<[|｜][\w▁]+[|｜]>|\[/?[A-Z_]{4,}\]")


def case(name, *values):
    """For `parametrize`. The default tests need nothing of llama.cpp's."""
    return pytest.param(name, *values, marks=[pytest.mark.oracle] * (name in IN_LLAMA_CPP))


ALL = [case(name) for name in IN_SHARED | IN_LLAMA_CPP]


def source_of(name):
    path = (SHARED / "data" / "templates" if name in IN_SHARED else FETCHED) / f"{name}.jinja"
    if not path.exists():
        fetched = "llama.cpp's templates: run tests/text/fetch.sh"
        pytest.skip(f"needs {'../shared' if name in IN_SHARED else fetched}")
    return path.read_text(encoding="utf-8")


@cache
def family_of(name):
    """With every control token that the template names."""
    family = (IN_SHARED | IN_LLAMA_CPP)[name]
    known = f"{family.control} {family.tags}".split()
    more = sorted(set(_CONTROL.findall(source_of(name))) - set(known))
    return family._replace(control=" ".join([*more, family.control]))


@cache
def prompter_of(name, pieces=()):
    """A template that is only for tools lies beside a plain one, as in its model's file."""
    templates = {_KEY: source_of(name)}
    if name.endswith("tool_use"):
        templates = {_KEY: "chatml", f"{_KEY}.tool_use": source_of(name)}
    return Prompter(family_of(name).metadata(pieces) | templates, pre=None, chat_template=None)
