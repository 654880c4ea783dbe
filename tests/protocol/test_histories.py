"""What clients send, in each published template: none of it is refused, and none is lost."""

import json
import re

import pytest

from ntransformer.engine.prompts import Prompter
from ntransformer.errors import ContextError, InputError
from ntransformer.protocol.request_parser import CHAT, MESSAGES, RESPONSES, TEXT, RequestParser
from ntransformer.protocol.transcript import Transcript
from tests.protocol.dialects import Exchange
from tests.text.published import ALL, case, prompter_of
from tests.text.replies.families import offer
from tests.text.vocabularies import byte_pairs

ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool"}


def chat(sketch):
    """System, Developer, User, Assistant, Tool result; a Call, one that Explains itself, a Pair,
    and one that is Broken. Each text is a word with its turn's number."""
    messages, ids = [], []
    for n, letter in enumerate(sketch):
        message = {"role": ROLES.get(letter, "assistant"), "content": f"word{n}"}
        if letter in "CEPB":
            ids = [f"call_{n}{k}" for k in range(1 + (letter == "P"))]
            arguments = f'{{"word": "value{n}' + '"}' * (letter != "B")
            function = {"name": "find", "arguments": arguments}
            message["tool_calls"] = [{"id": id, "function": function} for id in ids]
            message |= {"reasoning_content": "Hm."} if letter == "E" else {"content": None}
        elif letter == "T":
            message["tool_call_id"] = ids.pop(0) if ids else "call_gone"
        messages.append(message)
    return messages


def prompt(name, messages, url=CHAT, **fields):
    return Exchange(prompter_of(name), url, {"messages": messages, **fields}).prompt_text


SKETCHES = "UET USU SUS SDU SSU SCT SUU UCTU UAAU UBTAU UPTTAU AU UT UASU UCTSCT UCU S"


@pytest.mark.parametrize("name", ALL)
def test_every_turn_reaches_the_prompt(name):
    for n, sketch in enumerate(SKETCHES.split()):
        messages = chat(sketch)
        text = prompt(name, messages, tools=offer() if n % 4 != 3 else [])
        for word in re.findall(r"word\d|value\d", json.dumps(messages)):
            assert word in text, (sketch, word)
        assert "<insert:" not in text


@pytest.mark.parametrize(
    "name",
    [case("mistralai-Mistral-Nemo-Instruct-2407"), case("Mistral-Small-3.2-24B-Instruct-2506")],
)
def test_ids_become_nine_characters_distinct_and_the_same_on_every_turn(name):
    def ids(sketch):
        text = prompt(name, chat(sketch), tools=offer())
        return re.findall(r'(?:"id": "|\[CALL_ID\])(\w+)', text)

    first, later = ids("UPTT"), ids("UPTTCT")
    assert later[:2] == first and len(set(later)) == 3 and {len(id) for id in later} == {9}


@pytest.mark.parametrize("name", ALL)
def test_a_prefill_ends_the_prompt(name):
    messages = [*chat("U"), {"role": "assistant", "content": "Well, "}]
    continued = prompt(name, messages, continue_final_message=True)
    assert continued.endswith("Well, ") and prompt(name, messages, MESSAGES) == continued
    assert not prompt(name, messages).endswith("Well, ")
    prompter = prompter_of(name)
    said = Exchange(prompter, MESSAGES, {"messages": messages}, b" yes").whole["content"]
    assert said == [{"type": "text", "text": " yes"}]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        case("Qwen-Qwen3-0.6B", "<think>\n\n</think>\n\n"),
        case("Qwen3.5-4B", "<think>\n\n</think>\n\n"),
        case("GLM-4.6", "<think></think>"),
        case("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "<think>\n\n</think>\n\n"),
        case("openai-gpt-oss-120b", "<|channel|>final<|message|>"),
    ],
)
def test_each_way_to_switch_thinking_off(name, ending):
    assert not prompt(name, chat("U")).endswith(ending)
    assert prompt(name, chat("U"), reasoning_effort="none").endswith(ending)
    assert prompt(name, chat("U"), chat_template_kwargs={"enable_thinking": False}).endswith(ending)
    for field in "thinking", "reasoning":
        assert prompt(name, chat("U"), **{field: False}).endswith(ending)
        assert not prompt(name, chat("U"), **{field: True}).endswith(ending)
    assert prompt(name, chat("U"), MESSAGES, thinking={"type": "disabled"}).endswith(ending)
    body = {"input": "Hi", "reasoning": {"effort": "none"}}
    assert Exchange(prompter_of(name), "/v1/responses", body).prompt_text.endswith(ending)


def test_an_effort_is_rounded_to_the_templates_levels():
    name = "openai-gpt-oss-120b"
    assert "Reasoning: low" in prompt(name, chat("U"), reasoning_effort="minimal")
    assert "Reasoning: high" in prompt(name, chat("U"), MESSAGES, output_config={"effort": "max"})


def test_what_cannot_be_continued_is_refused():
    for sketch in "U", "UC":
        with pytest.raises(InputError, match="can be continued"):
            prompt("Qwen-Qwen3-0.6B", chat(sketch), continue_final_message=True)


@pytest.mark.parametrize("url", [TEXT, CHAT, MESSAGES])
def test_a_huge_prompt_is_refused_before_it_is_tokenized(url, monkeypatch):
    prompter, seen = prompter_of("Qwen-Qwen3-0.6B"), []
    encode = prompter.tokenizer._model.encode
    monkeypatch.setattr(
        prompter.tokenizer._model, "encode", lambda text: seen.append(len(text)) or encode(text)
    )
    text = "owl " * 2_000_000
    body = {"prompt": text} if url == TEXT else {"messages": [{"role": "user", "content": text}]}
    with pytest.raises(ContextError, match="characters or raise --ctx-size"):
        RequestParser("m", prompter, 4096, {}).begin(url, body, 0)
    assert sum(seen) < 100_000


@pytest.mark.parametrize(
    ("arguments", "count", "words"),
    [
        ("{}", 20_001, "20,000 tool calls at most"),
        ('{"a": [' + "[], " * 300_000 + "1]}", 1, "raise --ctx-size"),
        ({"a": [1] * 100_000}, 1, "raise --ctx-size"),
    ],
    ids=["many", "nested", "long"],
)
def test_huge_calls_are_refused_before_they_are_rendered(arguments, count, words, monkeypatch):
    monkeypatch.delattr("ntransformer.text.template.Mask")
    calls = [{"function": {"name": "find", "arguments": arguments}}] * count
    body = {"messages": [*chat("U"), {"role": "assistant", "tool_calls": calls}, *chat("T")]}
    with pytest.raises(InputError, match=words):
        RequestParser("m", prompter_of("Qwen-Qwen3-0.6B"), 4096, {}).begin(CHAT, body, 0)


def test_the_blocks_of_a_reply_become_one_message():
    transcript = Transcript()
    for _ in range(50_000):
        transcript.say("assistant", "x" * 199)
    (reply,) = transcript.messages()
    assert reply["content"] == "\n".join(["x" * 199] * 50_000)


def test_where_a_turn_takes_one_call_each_is_followed_by_its_own_result():
    user, calls, first, second = chat("UPTT")
    calls["tool_calls"][1]["function"] = {"name": "find", "arguments": {"word": "other"}}
    text = prompt("meta-llama-Llama-3.1-8B-Instruct", [user, calls, second, first], tools=offer())
    assert re.findall(r"value1|other|word[23]", text) == ["value1", "word2", "other", "word3"]


def test_a_template_that_tests_for_null_and_then_trips_on_it():
    source = (
        "{% for m in messages %}{{ m.content is none }}{{ m.content | length }}"
        "{{ m.tool_calls | default([]) | length }} {% endfor %}"
    )
    prompter = Prompter(byte_pairs(), pre=None, chat_template=source)
    assert "False50 False02 " in Exchange(prompter, CHAT, {"messages": chat("UPTT")}).prompt_text


def found_in_messages(tool):
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "rare"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    later = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return MESSAGES, "messages", [{"name": "search"}, tool], later


def found_in_responses(tool):
    call = {"type": "tool_search_call", "call_id": "a", "arguments": {}}
    output = {"type": "tool_search_output", "call_id": "a", "tools": [tool]}
    tool["type"] = "function"
    return (
        RESPONSES,
        "input",
        [{"type": "tool_search", "execution": "client"}, tool],
        [call, output],
    )


@pytest.mark.parametrize("found", [found_in_messages, found_in_responses])
def test_a_tool_that_is_found_in_mid_chat_can_be_called_and_keeps_the_prefix(found):
    url, key, tools, later = found({"name": "rare", "defer_loading": True})
    prompter = prompter_of("Qwen-Qwen2.5-7B-Instruct")
    reply = '<tool_call>\n{"name": "rare", "arguments": {}}\n</tool_call>'
    tokens = prompter.tokenizer.encode(reply, special=True, add_bos=False)
    first = Exchange(prompter, url, {key: chat("U"), "tools": tools})
    second = Exchange(prompter, url, {key: chat("U") + later, "tools": tools}, tokens)
    assert "rare" not in first.prompt_text and "rare" in second.prompt_text
    assert second.prompt_text.startswith(first.prompt_text)
    assert (second.whole.get("output") or second.whole["content"])[0]["name"] == "rare"
