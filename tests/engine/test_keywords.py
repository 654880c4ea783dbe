"""Python has what the server has: tools, schemas, reasoning, logprobs and streamed chats."""

import dataclasses
import json
import pickle
from collections import deque
from dataclasses import replace
from typing import Literal

import numpy as np
import pytest

import ntransformer
from ntransformer import Content, InputError, Reasoning, Result, ScoredToken, ToolCall
from ntransformer.engine.keywords import begin
from ntransformer.formats.synth.vocabulary import CHATML
from ntransformer.protocol.request_parser import CHAT, RequestParser
from tests.server.live import HELLO, Puppet
from tests.support.tiny import write_tiny
from tests.text.published import source_of

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
PING = {"type": "function", "function": {"name": "ping"}}
YES_OR_NO = {"enum": ["yes", "no"]}


def add(a: Literal[1, 2], b: Literal[3, 4] = 3):
    """Adds two numbers."""
    return a + b


@pytest.fixture(scope="module")
def model(tmp_path_factory, cache_home):
    dialect = replace(CHATML, template=source_of("Qwen-Qwen3-0.6B"))
    path = tmp_path_factory.mktemp("model") / "m.gguf"
    write_tiny(path, layers=1, width=64, context=2048, dialect=dialect)
    with ntransformer.load(path, device="cpu", threads=1, spec="off") as loaded:
        loaded._loop._stepper = Puppet(loaded._loop._stepper)
        yield loaded


def say(model, *replies):
    end = model._prompter.tokenizer.eos
    model._loop._stepper.script = deque(t for reply in replies for t in (*reply.encode(), end))


def prompt_of(model, messages, **keywords):
    return begin(model._prompter, 2048, messages, keywords).sequence.request.prompt


def test_a_tool_loop(model):
    say(model, f"<think>\nEasy.\n</think>\n\n{CALL}", "It is 5.")
    messages = list(HELLO)
    while (reply := model.chat(messages, tools=[add])).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            answer = add(**json.loads(call.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(answer)})
    assert reply.text == "It is 5." and len(messages) == 3
    tokens = prompt_of(model, messages, tools=[add])
    text = model.detokenize(tokens)
    assert "Adds two numbers." in text and f"Easy.\n</think>\n\n{CALL}" in text
    assert "<tool_response>\n5\n" in text
    saved = json.loads(json.dumps([HELLO[0], messages[1].message, messages[2]]))
    assert prompt_of(model, saved, tools=[add]) == tokens


@pytest.mark.parametrize(
    ("keywords", "fields"),
    [
        ({"reasoning": False}, {"enable_thinking": False}),
        ({"reasoning": "high"}, {"reasoning_effort": "high"}),
        ({"tools": [PING]}, {"tools": [PING]}),
        ({"tools": [PING], "tool_choice": "none"}, {"tools": [PING], "tool_choice": "none"}),
    ],
)
def test_the_prompt_is_the_servers(model, keywords, fields):
    response = RequestParser.of(model._engine, {}).begin(CHAT, {"messages": HELLO} | fields, 0)
    (generation,) = response.generations
    assert prompt_of(model, HELLO, **keywords) == generation.sequence.request.prompt


@pytest.mark.parametrize("choice", [add, "add", {"type": "function", "function": {"name": "add"}}])
def test_a_forced_call_fits_the_function(model, choice):
    (call,) = model.chat(HELLO, tools=[PING, add], tool_choice=choice, reasoning=False).tool_calls
    assert call.name == "add" and add(**json.loads(call.arguments)) in (4, 5, 6)


def test_a_method_whose_annotations_are_text(model):
    class Lamp:
        def switch(self, state: "Literal['on', 'off']"):
            return state

    tool = Lamp().switch
    (call,) = model.chat(HELLO, tools=[tool], tool_choice="required", reasoning=False).tool_calls
    assert tool(**json.loads(call.arguments)) in ("on", "off")


def test_schemas_and_grammars_bind_chats_and_texts(model):
    @dataclasses.dataclass
    class Verdict:
        sure: bool

    reply = model.chat(HELLO, json_schema=Verdict, reasoning=False, max_tokens=200)
    assert isinstance(Verdict(**json.loads(reply.text)).sure, bool)
    for result in model.generate_many(["a", "b"], json_schema=YES_OR_NO, ignore_eos=True):
        assert json.loads(result.text) in ("yes", "no")
    assert model.generate("a", grammar='root ::= "x" [0-9]').text[0] == "x"


def test_a_budget_ends_the_thought(model):
    say(model, "<think>\nOn and on and on and on")
    reply = model.chat(HELLO, reasoning_budget=16, max_tokens=60, json_schema=YES_OR_NO)
    model._loop._stepper.script.clear()
    assert reply.reasoning.startswith("On") and len(reply.reasoning) < 16


def test_logprobs_are_the_models(model):
    result = model.generate("Hello", max_tokens=5, logprobs=3, ignore_eos=True)
    prompt = model.tokenize("Hello")
    rows = model.logits(prompt + result.tokens)[len(prompt) - 1 : -1].astype(np.float64)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    assert [each.id for each in result.logprobs] == result.tokens
    for row, token in zip(rows, result.logprobs, strict=True):
        assert token.logprob == pytest.approx(row[token.id], abs=1e-5)
        assert [each.id for each in token.top] == list(np.argsort(-row)[:3])
    assert model.generate("Hello", max_tokens=2).logprobs == []
    assert model.generate("Hello", max_tokens=2, logprobs=True).logprobs[0].top == []


def test_events_add_up_to_the_result_that_ends_them(model):
    written = f"<think>\nEasy.\n</think>\n\nWait.\n{CALL}\n{CALL}"
    say(model, written)
    *events, result = model.events(HELLO, tools=[add], logprobs=True)

    def of(kind):
        return [each for each in events if isinstance(each, kind)]

    assert isinstance(result, Result) and of(ToolCall) == result.tool_calls
    assert len(result.tool_calls) == 2 and of(ScoredToken) == result.logprobs
    assert "".join(each.text for each in of(Reasoning)) == result.reasoning == "Easy."
    assert "".join(each.text for each in of(Content)) == result.text == "Wait."
    assert "".join(each.text for each in result.logprobs) == written


def test_a_model_cannot_be_sent_to_a_pool_of_processes(model):
    with pytest.raises(InputError, match="another process"):
        pickle.dumps(model.generate)


def opaque(model: ntransformer.Model):
    pass


@pytest.mark.parametrize(
    ("prompt", "keywords", "cause"),
    [
        ("Hi", {"tools": [add]}, "only to a chat"),
        (HELLO, {"tools": add}, "must be a list"),
        (HELLO, {"tools": [3]}, "list of objects"),
        (HELLO, {"tools": [lambda: 1]}, "no name"),
        (HELLO, {"tools": [opaque]}, "opaque has no JSON Schema"),
        (HELLO, {"tools": [add], "tool_choice": "other"}, "names other"),
        (HELLO, {"tool_choice": 3}, "tool_choice is"),
        (HELLO, {"reasoning": "hard"}, "high"),
        (HELLO, {"reasoning_budget": -2}, "budget"),
        (HELLO, {"json_schema": "{}"}, "json.loads"),
        (HELLO, {"json_schema": 3}, "json_schema 3"),
        (HELLO, {"json_schema": {"enum": {1, 2}}}, "not JSON: it holds {1, 2}"),
        (HELLO, {"tools": [{"name": "f", "parameters": {"type": dict}}]}, "A tool is not JSON"),
        ("Hi", {"json_schema": {}, "grammar": "x"}, "Give one"),
        ("Hi", {"logprobs": -1}, "logprobs is"),
    ],
)
def test_refusals(model, prompt, keywords, cause):
    with pytest.raises(InputError, match=cause):
        model.stream(prompt, **keywords)
