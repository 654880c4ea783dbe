"""Each family's tool calls and reasoning, as its real template writes them."""

import json
import re
from collections import namedtuple

import numpy as np
import pytest

from ntransformer.engine.prompts import Prompter
from ntransformer.protocol.request_parser import CHAT, RequestParser
from tests.text.vocabularies import byte_pairs, sentence_pieces

Call = namedtuple("Call", "name arguments")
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
