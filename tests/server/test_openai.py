"""The official client against a live server."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

import ntransformer
from ntransformer.errors import StorageError
from tests.server.live import HELLO, serving, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "東京"]}, "days": {"enum": [1, 2]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "dög"]}},
}
IN_JSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
NO_THOUGHT = {ord("<"): -100}


@pytest.fixture(scope="module")
def openai():
    import openai  # slow, so not while every worker collects

    return openai


def connect(openai, live):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{live.url}/v1", api_key="-", max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def client(openai, live):
    with connect(openai, live) as made:
        yield made


@pytest.fixture(scope="module")
def model(path):
    with ntransformer.load(path, device="cpu", threads=1) as loaded:
        yield loaded


@pytest.fixture
def chat(client):
    def create(messages=HELLO, **fields):
        return client.chat.completions.create(model="any", messages=messages, **fields)

    return create


@pytest.fixture
def complete(client):
    return lambda prompt, **fields: client.completions.create(model="any", prompt=prompt, **fields)


def test_the_model_is_listed(openai, client):
    assert [each.id for each in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 1024
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_answers_are_those_of_the_python_api(chat, complete, model):
    expected, response = model.chat(HELLO, max_tokens=20, seed=5), chat(max_tokens=20, seed=5)
    assert response.choices[0].message.content == expected.text
    assert response.choices[0].finish_reason == "length"
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.stats.prompt_tokens, 20)
    response = complete(["a", "bc"], max_tokens=9, temperature=0)
    texts = [each.text for each in model.generate_many(["a", "bc"], max_tokens=9, temperature=0)]
    assert [choice.text for choice in response.choices] == texts
    assert complete([97], max_tokens=9, temperature=0).choices[0].text == texts[0]


def test_overlapping_requests_share_passes_and_keep_their_answers(live, complete, model):
    live.puppet.rows.clear()
    with ThreadPoolExecutor(6) as threads:
        with live.held():
            futures = [threads.submit(complete, f"{n}", max_tokens=12, seed=n) for n in range(6)]
            until(lambda: live.service.dispatcher.unfinished == 6)
        for n, future in enumerate(futures):
            expected = model.generate(f"{n}", max_tokens=12, seed=n)
            assert future.result().choices[0].text == expected.text
    assert len(live.puppet.rows) <= 13


def test_choices_differ_and_stream_as_they_would_whole(chat):
    fields = {"n": 3, "seed": 1, "max_tokens": 12, "temperature": 1}
    whole = chat(**fields)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3 and whole.usage.completion_tokens == 36
    assert whole.usage.prompt_tokens == chat(max_tokens=1).usage.prompt_tokens
    streamed = [""] * 3
    for chunk in chat(stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_without_a_seed_answers_vary(chat):
    assert len({chat(max_tokens=16, temperature=2).choices[0].message.content for _ in "ab"}) == 2


def test_the_forms_that_clients_send_are_accepted(chat):
    plain = [
        {"role": "system", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "content": ""},
        *HELLO,
    ]
    odd = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
        {**HELLO[0], "name": "me"},
        {"role": "assistant", "content": None, "tool_calls": None},
        *HELLO,
    ]
    more = {"user": "x", "stop": None, "n": None, "extra_body": {"novelty": [1], "top_k": 40}}
    first, second = (
        chat(plain, max_tokens=5, seed=1),
        chat(odd, max_completion_tokens=5, seed=1, **more),
    )
    assert first.choices == second.choices


@pytest.mark.parametrize("asked", [False, True])
def test_the_usage_chunk_comes_only_when_asked_for(chat, asked):
    *chunks, last = chat(max_tokens=3, stream=True, stream_options={"include_usage": asked})
    assert all(chunk.usage is None and chunk.choices for chunk in chunks)
    assert (last.choices == [] and last.usage.completion_tokens == 3) if asked else not last.usage


def test_a_stop_leaks_through_neither_text_nor_logprobs(live, chat):
    live.say("한 🙂 DEFx ABCDEFGHIJK")
    choices = [each.choices[0] for each in chat(stream=True, stop="DEFGHIJ", logprobs=True)]
    scores = [score for each in choices if each.logprobs for score in each.logprobs.content]
    assert "".join(each.delta.content or "" for each in choices) == "한 🙂 DEFx ABC"
    assert bytes(byte for score in scores for byte in score.bytes).decode() == "한 🙂 DEFx ABC"
    assert choices[-1].finish_reason == "stop"
    live.puppet.script.clear()


@pytest.mark.parametrize("new", [0, 3])
def test_echoed_logprobs_are_the_models(complete, model, new):
    prompt = "The quick brown fox " * 20
    choice = complete(prompt, echo=True, logprobs=2, max_tokens=new, temperature=0).choices[0]
    result = model.generate(prompt, max_tokens=new, temperature=0)
    tokens = model.tokenize(prompt) + result.tokens
    logits = model.logits(tokens[:-1]).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    scores = choice.logprobs
    assert choice.text == prompt + result.text
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    chosen = expected[range(len(expected)), tokens[1:]]
    np.testing.assert_allclose(scores.token_logprobs[1:], chosen, atol=1e-4)
    best = [max(each.values()) for each in scores.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected.max(axis=1), atol=1e-4)
    for token, offset in zip(scores.tokens[: -new or None], scores.text_offset, strict=False):
        assert choice.text.startswith(token, offset)


def test_an_end_token_is_scored_too(live, complete):
    """lm-eval drops the last score, taking it for that of the one new token."""
    live.say("")
    scores = complete([1, 2, 3], echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
    assert len(scores.token_logprobs) == 4 and scores.tokens[-1] == "<|im_end|>"


def test_chat_logprobs_rank_the_alternatives(chat):
    response = chat(max_tokens=4, temperature=0, logprobs=True, top_logprobs=3)
    assert len(response.choices[0].logprobs.content) == 4
    for score in response.choices[0].logprobs.content:
        values = [each.logprob for each in score.top_logprobs]
        assert len(values) == 3 and values == sorted(values, reverse=True)
        assert (score.token, score.logprob) == (score.top_logprobs[0].token, values[0])


def test_biases_and_penalties_steer(complete):
    fields = {"max_tokens": 6, "temperature": 0, "logit_bias": {ord("x"): 100}}
    assert complete("a", **fields).choices[0].text == "xxxxxx"
    fields |= {"max_tokens": 60, "logit_bias": {ord("x"): 100, ord("y"): 100}}
    text = complete("a", frequency_penalty=2, **fields).choices[0].text
    assert set(text) == {"x", "y"} and abs(text.count("x") - 30) < 5


def test_every_sample_keeps_to_the_schema(chat, complete):
    fields = {"n": 8, "seed": 0, "temperature": 1.5, "max_tokens": 200}
    choices = chat(response_format=IN_JSON, logit_bias=NO_THOUGHT, **fields).choices
    texts = [choice.message.content for choice in choices]
    raw = complete("x", extra_body={"response_format": IN_JSON}, **fields).choices
    assert {choice.finish_reason for choice in choices + raw} == {"stop"}
    assert len(set(texts)) > 4
    for text in texts + [choice.text for choice in raw]:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_reasoning_is_free_and_apart_from_the_bound_answer(live, chat):
    live.say('<think>\nHm, {no JSON\n</think>\n\n{"a": 1}')
    message = chat(response_format={"type": "json_object"}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm, {no JSON", '{"a": 1}')
    live.say("<think>Hm</think> Yes")
    deltas = [chunk.choices[0].delta for chunk in chat(stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm"
    assert "".join(delta.content or "" for delta in deltas) == "Yes"


def test_the_stream_helper_assembles_tool_calls_and_they_can_be_sent_back(live, client, chat):
    live.say(
        'Checking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>\n'
        '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    )
    with client.chat.completions.stream(
        model="x", messages=HELLO, tools=[WEATHER, CLOCK]
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Checking.", "tool_calls")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("weather", {"city": "東京"}),
        ("clock", {}),
    ]
    assert calls[0].id != calls[1].id
    results = [{"role": "tool", "tool_call_id": call.id, "content": "9"} for call in calls]
    history = [*HELLO, choice.message.model_dump(), *results]
    with live.held(), chat(history, tools=[WEATHER, CLOCK], stream=True):
        live.puppet.entered.wait(60)
        prompt = live.engine.prompter.tokenizer.decode(
            live.engine.loop.scheduler.sequences[-1].tokens
        )
    assert '"arguments": {"city": "東京"}' in prompt and prompt.count("<tool_response>") == 2
    until(lambda: not live.service.dispatcher.unfinished)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_forced_call_keeps_to_its_schema(chat, choice):
    fields = {"n": 6, "seed": 0, "temperature": 2, "logit_bias": {ord("h"): -100}}
    for answer in chat(tools=[WEATHER, CLOCK], tool_choice=choice, **fields).choices:
        (call,) = answer.message.tool_calls
        assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
        assert call.function.name == "weather" or choice == "required"
        schema = (
            WEATHER["function"]["parameters"] if call.function.name == "weather" else {"const": {}}
        )
        jsonschema.validate(json.loads(call.function.arguments), schema)


def test_tool_choice_none_leaves_a_call_as_text(live, chat):
    live.say(text := '<tool_call>{"name": "clock"}</tool_call>')
    assert chat(tools=[CLOCK], tool_choice="none").choices[0].message.content == text


def test_a_prompt_past_the_context_names_both_counts(openai, chat):
    turns = [{"role": role, "content": "#" * 400} for role in ("user", "assistant", "user")]
    with pytest.raises(openai.BadRequestError, match=r"has 12\d\d tokens.* 1024") as caught:
        chat(turns)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_pass_is_reported_and_the_next_request_works(openai, live, chat, stream):
    live.puppet.fail_with = StorageError("The disk is gone.")
    with pytest.raises(openai.APIError, match="The disk is gone"):
        list(chat(max_tokens=2, stream=stream))
    assert live.fetch("/health").status == 503
    assert chat(max_tokens=2).usage.completion_tokens == 2
    assert live.fetch("/health").status == 200
    assert live.metric("kv_pages_used") == 0


def test_a_saved_prompt_serves_the_next_server(openai, path, tmp_path):
    system = {"role": "system", "content": "Rule. " * 40}
    responses = []
    for question in ("One", "Two", "One"):
        with serving(path, prompt_cache=tmp_path) as live, connect(openai, live) as client:
            messages = [system, {"role": "user", "content": question}]
            fields = {"max_tokens": 8, "seed": 1, "extra_body": {"save_prompt": not responses}}
            responses.append(client.chat.completions.create(model="x", messages=messages, **fields))
    cached = [each.usage.prompt_tokens_details.cached_tokens for each in responses]
    assert cached[0] == 0 and min(cached[1:]) > responses[0].usage.prompt_tokens - 40
    assert responses[0].choices == responses[2].choices
