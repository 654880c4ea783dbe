"""Each family's tool calls and reasoning, as its real template writes them."""

import json
import re

import numpy as np
import pytest

from ntransformer.engine.prompts import Prompter
from ntransformer.protocol.request_parser import CHAT, RequestParser
from ntransformer.text.replies.parser import ReplyParser, Text
from ntransformer.text.reply_forms import HERMES, Call, form_of
from tests.text.vocabularies import byte_pairs, sentence_pieces

ARGUMENTS = {"city": "東京 <b>", "code": "12", "days": 2, "hot": True, "hours": [1, 2]}
TYPES = {"city": "string", "code": "string", "days": "integer", "hot": "boolean", "hours": "array"}
SCHEMA = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = {"weather": SCHEMA}
OFFER = [{"function": {"name": "weather", "description": "Forecast", "parameters": SCHEMA}}]
CALL = Call("weather", ARGUMENTS)
QUESTION = {"role": "user", "content": "Rain?"}

# The template, its control tokens with the end of a turn last, and its tags.
THINK = ("<think>", "</think>")
QWEN = (("<s>", "<|im_start|>", "<|im_end|>"), (*THINK, "<tool_call>", "</tool_call>"))
LLAMA = (("<s>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|eot_id|>"), ())
HARMONY = ("<s>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>")
GRANITE = "ibm-granite-granite-3.3-2B-Instruct"
FAMILIES = {
    "Qwen-Qwen2.5-7B-Instruct": QWEN,
    "Qwen-Qwen3-0.6B": QWEN,
    "Qwen3-Coder": QWEN,
    "HuggingFaceTB-SmolLM3-3B": QWEN,
    "GLM-4.6": (("<s>", "<|assistant|>", "<|observation|>"), (*QWEN[1], "<arg_key>", "</arg_key>")),
    "meta-llama-Llama-3.1-8B-Instruct": LLAMA,
    "mistralai-Mistral-Nemo-Instruct-2407": (("<s>", "[INST]", "[TOOL_CALLS]", "</s>"), ()),
    "openai-gpt-oss-120b": (HARMONY, ()),
}


def parse(text, form=HERMES, tools=TOOLS, thinking=False):
    """The reasoning, the content and the calls, which no way of cutting the text may change."""
    outcomes = []
    for size in (1, 2, 5, len(text) + 1):
        parser = ReplyParser(form, tools, thinking=thinking)
        parts = [p for at in range(0, len(text), size) for p in parser.push(text[at : at + size])]
        parts += parser.push("", final=True)
        fields = ("reasoning_content", "content")
        texts = (
            "".join(p.text for p in parts if isinstance(p, Text) and p.field == f) for f in fields
        )
        outcomes.append((*texts, [part for part in parts if isinstance(part, Call)]))
    assert outcomes == outcomes[:1] * 4
    return outcomes[0]


def family(shared, name, control=None, tags=None):
    control, tags = FAMILIES.get(name, (control, tags))
    source = (shared / "data" / "templates" / f"{name}.jinja").read_text()
    return Prompter(byte_pairs(control, tags), pre=None, chat_template=source)


def converse(prompter, body, choose):
    """Runs a request with no model. `choose` picks each token from those that are allowed."""
    builder = RequestParser("m", prompter, 9000, {}).begin(CHAT, {"messages": [QUESTION]} | body, 0)
    (generation,) = builder.generations
    sequence = generation.sequence
    while not builder.done:
        logits = np.zeros(prompter.tokenizer.size, np.float32)
        for processor in sequence.request.processors:
            processor(logits, sequence.tokens[sequence.stats.prompt_tokens :])
        builder.absorb(generation.absorb(sequence.accept(choose(logits), None, None)))
    return builder.response()["choices"][0]["message"]


def dictate(tokens):
    script = iter(tokens)

    def choose(logits):
        token = next(script)
        assert logits[token] == 0, "the grammar forbids this token"
        return token

    return choose


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [Call(each["name"], json.loads(each["arguments"])) for each in functions]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_as_the_template_writes_it_is_read_back(shared, name):
    prompter = family(shared, name)
    call = {"id": "abcdefghi", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    tools = [{"type": "function", **OFFER[0]}]

    def render(*messages, **keywords):
        return prompter.template.render([QUESTION, *messages], tools=tools, **keywords)

    prompt, whole = render(), render(reply, add_generation_prompt=False)
    assert "Forecast" in prompt and whole.startswith(prompt)
    tokenizer = prompter.tokenizer
    tokens = tokenizer.encode(whole.removeprefix(prompt), special=True, add_bos=False)
    message = converse(prompter, {"tools": OFFER}, dictate([*tokens, tokenizer.eos]))
    assert (calls_of(message), message["content"]) == ([CALL], None)
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Wet"}
    assert "Wet" in render(message, result)


def prompt_for(prompter, body):
    (generation,) = RequestParser("m", prompter, 9000, {}).begin(CHAT, body, 0).generations
    return prompter.tokenizer.decode(generation.sequence.request.prompt, special=True)


def two_calls():
    def call(city):
        arguments = json.dumps({"city": city})
        return {"id": city * 3, "function": {"name": "weather", "arguments": arguments}}

    reply = {"role": "assistant", "content": None, "tool_calls": [call("Ulm"), call("Aix")]}
    results = (
        {"role": "tool", "tool_call_id": city * 3, "content": weather}
        for city, weather in (("Aix", "Mistral"), ("Ulm", "Drizzle"))
    )
    return [QUESTION, reply, *results]


@pytest.mark.parametrize("choice", ["auto", "none"])
@pytest.mark.parametrize("name", [*FAMILIES, GRANITE, "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"])
def test_earlier_calls_and_their_results_reach_the_prompt(shared, name, choice):
    prompter = family(shared, name, ("<s>", "</s>"), ())
    bare = [{"function": {"name": "weather"}}]
    prompt = prompt_for(prompter, {"messages": two_calls(), "tools": bare, "tool_choice": choice})
    for city in ("Ulm", "Aix"):
        assert re.search(rf"city\W+(arg_\w+\W+)*{city}", prompt)
    assert "Mistral" in prompt and "Drizzle" in prompt


def test_where_a_turn_takes_one_call_each_is_followed_by_its_own_result(shared):
    prompter = family(shared, "meta-llama-Llama-3.1-8B-Instruct")
    prompt = prompt_for(prompter, {"messages": two_calls(), "tools": OFFER})
    assert re.findall("Ulm|Aix|Mistral|Drizzle", prompt) == ["Ulm", "Drizzle", "Aix", "Mistral"]


def test_a_template_that_tests_for_null_and_then_trips_on_it():
    source = (
        "{% for m in messages %}{{ m.content is none }}{{ m.content | length }}"
        "{{ m.tool_calls | default([]) | length }} {% endfor %}"
    )
    prompter = Prompter(byte_pairs(*QWEN), pre=None, chat_template=source)
    assert "False50 False02 " in prompt_for(prompter, {"messages": two_calls()})


@pytest.mark.parametrize("name", [*FAMILIES, GRANITE])
def test_whatever_a_grammar_allows_is_read_back(shared, name):
    prompter = family(shared, name, ("<s>", "<|tool_call|>", "<|end_of_text|>"), ())
    chance = np.random.default_rng(0)
    # Marks are likely, so that reasoning both begins and ends.
    weights = np.where(np.arange(prompter.tokenizer.size) < 256, 0, 4)

    def choose(logits):
        return int((logits + weights + chance.gumbel(size=len(logits))).argmax())

    schema = {"const": {"city": "Oslo"}}
    tool = {"function": {"name": "weather", "description": "Forecast", "parameters": schema}}
    bound = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    if "<think>" in prompter.template.source and "<think>" not in prompter.tokenizer.markers:
        weights[ord("<")] = -99
    for _ in range(3):
        message = converse(prompter, {"tools": [tool], "tool_choice": "required"}, choose)
        assert calls_of(message) == [Call("weather", {"city": "Oslo"})]
        assert converse(prompter, bound, choose)["content"] == '{"city": "Oslo"}'


def test_a_prompt_that_opens_the_reasoning_is_noticed(shared):
    prompter = family(shared, "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", ("<s>", "</s>"), THINK)
    tokens = [*prompter.tokenizer.encode("Hm.\n</think>\n\n{}"), prompter.tokenizer.eos]
    for body in ({}, {"response_format": {"type": "json_object"}}):
        message = converse(prompter, body, dictate(tokens))
        assert (message["reasoning_content"], message["content"]) == ("Hm.", "{}")


def test_a_grammar_adds_no_space_with_sentencepiece():
    prompter = Prompter(sentence_pieces(), pre=None, chat_template="chatml")
    schema = {"const": {"ab": "a ab é"}}
    body = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    message = converse(prompter, body, lambda logits: int(np.flatnonzero(logits == 0)[-1]))
    assert message["content"] == '{"ab": "a ab é"}'


CALLED = '<tool_call>{"name": "weather", "arguments": {"city": "%s"}}</tool_call>'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" a <b> </think> c \n", ("", " a <b> </think> c \n", [])),
        ("\n<think>\n a\n\nb \n</think>\n\nc <think>", ("a\n\nb", "c <think>", [])),
        ("<think>cut off </thi", ("cut off </thi", "", [])),
        ("<thi", ("", "<thi", [])),
        (f"<think>{CALLED % 1}</think>", (CALLED % 1, "", [])),
        ("a\n<tool_call>{oops}</tool_call> b", ("", "a\n<tool_call>{oops}</tool_call> b", [])),
        ('<tool_call>{"name": "weather", "argu', ("", '<tool_call>{"name": "weather", "argu', [])),
        ('<tool_call>{"name": "other"}', ("", "", [Call("other", {})])),
        (CALLED % "</tool_call>", ("", "", [Call("weather", {"city": "</tool_call>"})])),
    ],
)
def test_odd_replies_lose_nothing(text, expected):
    assert parse(text) == expected


def test_llamas_json_is_a_call_only_if_it_names_a_tool():
    form, call = form_of("<|start_header_id|>"), '{"name": "weather", "parameters": {}}'
    assert parse(f"<|python_tag|>{call}; {call}", form)[2] == [Call("weather", {})] * 2
    for text in ('{"name": "Ann"}', f"Try {call}", "{ not JSON"):
        assert parse(text, form) == ("", text, [])
    assert parse(call, form, {}) == ("", call, [])


def test_later_mistral_models_name_each_call_in_plain_text():
    text = '[TOOL_CALLS]weather[ARGS]{"days": 1}[TOOL_CALLS]weather[ARGS]{}'
    assert parse(text, form_of(text))[2] == [Call("weather", {"days": 1}), Call("weather", {})]


def test_granite_3_1_writes_another_mark_than_its_template():
    text = '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]'
    assert parse(text, form_of("<|tool_call|>")) == ("", "", [Call("weather", {"city": "Oslo"})])


def test_harmony_channels():
    form = form_of("<|channel|>")
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    assert parse(f"{thought}<|channel|>final<|message|>Yes", form) == ("Hm", "Yes", [])
    call = "<|channel|>commentary to=functions.weather json<|message|>{}"
    assert parse(thought + call, form) == ("Hm", "", [Call("weather", {})])
