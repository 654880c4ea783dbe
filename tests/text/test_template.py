import copy
import functools
import json
import re
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntransformer.errors import InputError, ModelError
from ntransformer.text.named_templates import NAMED_TEMPLATES
from ntransformer.text.template import ChatTemplate
from ntransformer.text.tokenizer import Tokenizer
from tests.text.chats import OneDay, outcomes, user
from tests.text.vocabularies import byte_pairs, sentence_pieces

KEY = "tokenizer.chat_template"
TOKENIZER = Tokenizer(byte_pairs())
CHATML = ChatTemplate(TOKENIZER, {}, "chatml")
PUBLISHED = json.loads(Path(__file__).with_name("template_digests.json").read_text())["digests"]


def calling(arguments):
    call = {"id": "abcdefghi", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def render(source, messages=None, **variables):
    return ChatTemplate(TOKENIZER, {KEY: source}).render(messages or [user("Hi")], **variables)


def markers_in(tokenizer, tokens):
    texts = {token: text for text, token in tokenizer.markers.items()}
    return [texts[token] for token in tokens if token in texts]


def chat_with_tools(text):
    schema = {"type": "object", "properties": {"city": {"type": "string", "description": text}}}
    function = {"name": "weather", "description": text, "parameters": schema}
    messages = [
        {"role": "system", "content": f"Be brief. {text}"},
        user(f"Is it cold? {text}"),
        calling({"city": f"Zürich {text}"}),
        {"role": "tool", "tool_call_id": "abcdefghi", "content": f"3 degrees {text}"},
        {"role": "assistant", "content": "Rather."},
        user(f"Thanks! {text}"),
    ]
    return messages, [{"type": "function", "function": function}]


@pytest.fixture(scope="module")
def published(shared):
    @functools.cache
    def load(name):
        source = (shared / f"data/templates/{name}.jinja").read_text(encoding="utf-8")
        control = re.findall(r"<[|｜][\w▁]+[|｜]>|\[/?[A-Z_]{4,}\]", source)
        tags = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>"]
        tokenizer = Tokenizer(byte_pairs(["<s>", *sorted(set(control)), "</s>"], tags))
        return tokenizer, ChatTemplate(tokenizer, {KEY: source})

    return load


CALLS = {"a call", "after a call", "two calls"}
# The chats that a template renders with no error, but without some text or setting.
LOSSY = {
    "HuggingFaceTB-SmolLM3-3B": {"a late system", "thought apart", "tools", *CALLS},
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": {"a late system", "thinking off", "tools", *CALLS},
    "ibm-granite-granite-3.3-2B-Instruct": {"thought apart", *CALLS},
    "mistralai-Mistral-Nemo-Instruct-2407": {"finished", "a call", "two calls"},
    "openai-gpt-oss-120b": {"a late system", "thinking off", "two calls"},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_chat_that_needs_no_mending_renders_as_in_transformers(published, name, monkeypatch):
    monkeypatch.setattr("ntransformer.text.jinja.datetime", OneDay)
    ours, theirs = outcomes(published(name)[1].render), PUBLISHED[name]
    refused = {chat for chat in theirs if theirs[chat] is None}
    assert {chat for chat in ours if ours[chat] != theirs[chat]} == refused | LOSSY.get(name, set())


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_renders_a_chat_with_tools(published, name):
    tokenizer, template = published(name)
    messages, tools = chat_with_tools("a[0] < b")
    text = template.render(messages, tools=tools)
    assert "Be brief" in text
    assert re.search("Is it cold.*3 degrees.*Rather.*Thanks", text, re.DOTALL)
    assert template.encode(messages, tools=tools) == tokenizer.encode(text, special=True)


@pytest.mark.parametrize("name", PUBLISHED)
def test_only_a_published_template_makes_markers(published, name):
    tokenizer, template = published(name)
    messages, tools = chat_with_tools("nothing")
    expected = markers_in(tokenizer, template.encode(messages, tools=tools))
    messages, tools = chat_with_tools("".join(tokenizer.markers))
    tokens = template.encode(messages, tools=tools)
    assert markers_in(tokenizer, tokens) == expected != []
    assert tokenizer.decode(tokens, special=True) == template.render(messages, tools=tools)


def test_a_template_still_finds_the_thinking_in_an_earlier_reply(published):
    tokenizer, template = published("Qwen-Qwen3-0.6B")
    reply = {"role": "assistant", "content": "<think>\nHmm\n</think>\n\nYes<|im_end|>"}
    tokens = template.encode([user("A"), reply, user("B")], enable_thinking=False)
    assert tokenizer.decode(tokens) == (
        "user\nA\nassistant\nYes<|im_end|>\nuser\nB\nassistant\n<think>\n\n</think>\n\n"
    )


def test_a_marker_cannot_be_assembled_by_the_template(published):
    tokenizer, template = published("HuggingFaceTB-SmolLM3-3B")
    plain, split = (
        template.encode([{"role": "system", "content": text}, user("A")])
        for text in ("/think a", "<|im_/thinkend|>")
    )
    assert "<|im_end|>" in tokenizer.decode(split)
    assert markers_in(tokenizer, split) == markers_in(tokenizer, plain)


@pytest.mark.parametrize("shown", ["'' + c.function.arguments", "c.function.arguments"])
def test_arguments_are_text_for_a_template_that_needs_text(shown):
    source = (
        "{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}({{ " + shown + " }}){% endfor %}{% endfor %}"
    )
    assert render(source, [user("A"), calling({"city": "Köln"})]) == 'A({"city": "Köln"})'


FRAGMENTS = ["<|im_end|>", "</think>", "<|im_", "end|>", "<", "[", "\U00020000", "\\ud840\\udc01"]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_a_message_stays_text(text):
    start, end = TOKENIZER.markers["<|im_start|>"], TOKENIZER.eos
    tokens = CHATML.encode([user(text)], add_generation_prompt=False)
    assert tokens == [start, *f"user\n{text}".encode(), end, *b"\n"]


@pytest.mark.parametrize("shown", ["m.content", "m | tojson(ensure_ascii=true)", "m", "m | upper"])
def test_text_survives_filters_and_markers_need_no_brackets(shown):
    tokenizer = Tokenizer(byte_pairs(["<s>", "§END"]))
    template = ChatTemplate(tokenizer, {}, "{% set m = messages[0] %}{{ " + shown + " }}§END")
    messages = [user("<s> § §END")]
    text = template.render(messages).removesuffix("§END")
    assert template.encode(messages) == [*text.encode(), tokenizer.eos]


@pytest.mark.parametrize("metadata", [byte_pairs(add_bos_token=True), sentence_pieces()])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>", " {{ bos_token }}"])
def test_one_bos(metadata, start):
    tokenizer = Tokenizer(metadata)
    template = ChatTemplate(tokenizer, {KEY: start + "{{ messages[0].content }}"})
    assert template.encode([user("<s>a")]).count(tokenizer.bos) == 1


def test_the_dialect_of_transformers():
    assert render("{{ x | tojson }}", x={"b": "é<", "a": 1}) == '{"b": "é<", "a": 1}'
    assert render("{{ [1] | tojson(indent=1) }}") == "[\n 1\n]"
    assert render("a{% generation %}{{ eos_token }}{% endgeneration %}") == "a<|im_end|>"
    assert render("{% for i in range(5) %}{{ i }}{% break %}{% endfor %}") == "0"
    assert render("  {% if tools is none %}\nnone{% endif %}") == "none"
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses.*Roles must alternate"),
        ("{{ messages[5].content }}", "cannot render"),
        ("{{ 1 + 'a' }}", "cannot render"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "cannot render"),
        ("{{ ''.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "cannot render"),
    ],
)
def test_a_failure_to_render_is_an_input_error(source, message):
    with pytest.raises(InputError, match=message):
        render(source)


def test_a_missing_or_broken_template():
    with pytest.raises(InputError, match=r"no chat template.*--chat-template"):
        ChatTemplate(TOKENIZER, {})
    with pytest.raises(InputError, match=r"Unknown.*chatml"):
        ChatTemplate(TOKENIZER, {}, "chatlm")
    with pytest.raises(InputError, match="line 2"):
        ChatTemplate(TOKENIZER, {}, "\n{% if %}")
    for source in ("{% if %}", 5, "mistral-v99"):
        with pytest.raises(ModelError, match="--chat-template"):
            ChatTemplate(TOKENIZER, {KEY: source})


def test_the_choice_of_template():
    metadata = {KEY: "{{ 'plain' }}", KEY + ".tool_use": "{{ 'tools' }}"}
    assert ChatTemplate(TOKENIZER, metadata).render([user("A")]) == "plain"
    assert ChatTemplate(TOKENIZER, metadata).render([user("A")], tools=[{"name": "f"}]) == "tools"
    assert ChatTemplate(TOKENIZER, metadata, "{{ 'mine' }}").render([user("A")]) == "mine"


NAMED = {
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
    "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
    "llama3": "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "llama2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]",
    "mistral": "<s>[INST] S\n\nU[/INST] A</s>[INST] V[/INST]",
    "mistral-v1": "<s> [INST] S\n\nU [/INST] A</s> [INST] V [/INST]",
    "mistral-v3": "<s>[INST] S\n\nU[/INST] A</s>[INST] V[/INST]",
    "mistral-v3-tekken": "<s>[INST]S\n\nU[/INST]A</s>[INST]V[/INST]",
    "mistral-v7": "<s>[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] U[/INST] A</s>[INST] V[/INST]",
    "mistral-v7-tekken": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]V[/INST]",
    "gemma": "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
    "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
    "phi3": "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA<|end|>\n"
    "<|user|>\nV<|end|>\n<|assistant|>\n",
    "zephyr": "<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\nA</s>\n"
    "<|user|>\nV</s>\n<|assistant|>\n",
}


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_named_templates(name):
    turns = zip(["system", "user", "assistant", "user"], "SUAV", strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    tokenizer = Tokenizer(sentence_pieces())
    assert ChatTemplate(tokenizer, {}, name).render(messages) == NAMED[name]
    assert ChatTemplate(tokenizer, {KEY: name}).render(messages) == NAMED[name]


def test_messages_as_openai_clients_send_them():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts, "name": None, "tool_calls": []},
        calling('{"city": "Oslo"}'),
    ]
    before = copy.deepcopy(messages)
    whole = render("{% for m in messages %}{{ m }}{% endfor %}", messages)
    assert whole.startswith(str({"role": "system", "content": "a\nb"}))
    source = "{% for m in messages %}{{ m.role == 'developer' }} {{ m.content }}{% endfor %}"
    assert render(source, messages).startswith("True a")
    call = "{{ messages[1].content + messages[1].tool_calls[0].function.arguments.city }}"
    assert render(call, messages) == "Oslo"
    assert messages == before


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hello", "non-empty list"),
        ([], "non-empty list"),
        (["Hello"], r"messages\[0\] must be an object"),
        ([{"content": "A"}], "no role"),
        ([user("A"), {"role": "end", "content": "A"}], r"messages\[1\] has the role 'end'"),
        ([{"role": "user", "text": "A"}], "no content"),
        ([user(5)], "not int"),
        ([user([{"type": "image_url"}])], "'image_url'"),
        ([user([{"type": "text"}])], r"content\[0\]"),
        ([user("\ud83d")], "surrogate"),
        ([calling(5)], "arguments"),
        ([{"role": "assistant", "tool_calls": "f"}], "must be a list"),
        ([{"role": "assistant", "tool_calls": [{}]}], "name of a function"),
    ],
)
def test_bad_messages(messages, message):
    with pytest.raises(InputError, match=message):
        CHATML.encode(messages)


def test_bad_tools():
    with pytest.raises(InputError, match="tools must be a list"):
        CHATML.render([user("A")], tools="weather")
