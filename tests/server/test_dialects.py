"""The official SDKs against a live server, in all three dialects."""

import json
from contextlib import closing

import pydantic
import pytest

from ntransformer.errors import StorageError
from ntransformer.server import answer
from ntransformer.server.guards import Access
from ntransformer.server.intake import Limits
from tests.protocol.dialects import events_in
from tests.server.live import HELLO, serving, write_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
KEY = {"x-api-key": "sesame"}
FIND = {"type": "object", "properties": {"word": {"type": "string"}}}
WORDS = ["owl", 'a "東京"\n', "cat"]
THOUGHTS = ["Step 0.", "Step 1.", "Step 2.", "Enough."]
BODIES = {
    CHAT: {"messages": HELLO, "tools": [{"function": {"name": "find", "parameters": FIND}}]},
    RESPONSES: {"input": "Hello", "tools": [{"type": "function", "name": "find"}]},
    MESSAGES: {"messages": HELLO, "tools": [{"name": "find", "input_schema": FIND}]},
}


def call(word):
    arguments = json.dumps({"word": word}, ensure_ascii=False)
    return f'<tool_call>\n{{"name": "find", "arguments": {arguments}}}\n</tool_call>'


SCRIPT = [
    f"<think>{thought}</think>{text}"
    for thought, text in zip(THOUGHTS, [*(f"So.\n{call(w)}" for w in WORDS), "Done."], strict=True)
]


@pytest.fixture(scope="module")
def live(tmp_path_factory, cache_home):
    path = write_model(tmp_path_factory.mktemp("dialects") / "tiny.gguf", 2048)
    with serving(path, Access(api_key="sesame"), Limits(8 << 20, 8)) as server:
        yield server


@pytest.fixture(scope="module")
def openai(live):
    import openai  # slow, so not while every worker collects

    direct = openai.DefaultHttpxClient(trust_env=False)
    options = {"base_url": f"{live.url}/v1", "max_retries": 0, "http_client": direct}
    with openai.OpenAI(api_key="sesame", **options) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic(live):
    import anthropic

    direct = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"base_url": live.url, "max_retries": 0, "http_client": direct}
    with anthropic.Anthropic(api_key="sesame", **options) as client:
        yield client


def assert_all_was_reused(counts):
    """Each is a turn's prompt, what of it was cached, and its reply. Reuse goes by pages."""
    for (prompt, _, written), (_, cached, _) in zip(counts, counts[1:], strict=False):  # noqa: RUF007
        assert prompt + written - 16 <= cached


def test_a_tool_loop_in_chat_completions(live, openai):
    messages, said, counts = list(HELLO), [], []
    tools = [{"type": "function", "function": {"name": "find", "parameters": FIND}}]
    for line in SCRIPT:
        live.say(line, in_bytes=False)
        with openai.chat.completions.stream(
            model="any", messages=messages, tools=tools, stream_options={"include_usage": True}
        ) as stream:
            reply = stream.get_final_completion()
        message, usage = reply.choices[0].message, reply.usage
        cached = usage.prompt_tokens_details.cached_tokens
        counts.append((usage.prompt_tokens, cached, usage.completion_tokens))
        messages.append(message.model_dump())
        for each in message.tool_calls or ():
            said.append(json.loads(each.function.arguments)["word"])
            messages.append({"role": "tool", "tool_call_id": each.id, "content": "Found"})
    assert (said, message.content, reply.choices[0].finish_reason) == (WORDS, "Done.", "stop")
    assert [each["reasoning_content"] for each in messages[1::2]] == THOUGHTS
    assert_all_was_reused(counts)


def test_a_tool_loop_in_responses(live, openai):
    items, said, thoughts, counts = list(HELLO), [], [], []
    tools = [{"type": "function", "name": "find", "parameters": FIND}]
    for line in SCRIPT:
        live.say(line, in_bytes=False)
        with openai.responses.stream(
            model="any", instructions="Be brief.", input=items, tools=tools, store=False
        ) as stream:
            reply = stream.get_final_response()
        usage = reply.usage
        cached = usage.input_tokens_details.cached_tokens
        counts.append((usage.input_tokens, cached, usage.output_tokens))
        items += reply.output
        thoughts.append(reply.output[0].content[0].text)
        for each in (item for item in reply.output if item.type == "function_call"):
            said.append(json.loads(each.arguments)["word"])
            items.append({"type": "function_call_output", "call_id": each.call_id, "output": "Hm"})
    assert (said, thoughts, reply.output_text) == (WORDS, THOUGHTS, "Done.")
    assert_all_was_reused(counts)


def test_a_tool_loop_in_messages(live, anthropic):
    messages, said, thoughts, reasons, counts = list(HELLO), [], [], [], []
    fields = {"model": "any", "tools": [{"name": "find", "input_schema": FIND}]}
    fields["system"] = [
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    ]
    for line in SCRIPT:
        live.say(line, in_bytes=False)
        prompt = anthropic.messages.count_tokens(messages=messages, **fields).input_tokens
        with anthropic.messages.stream(messages=messages, max_tokens=999, **fields) as stream:
            reply = stream.get_final_message()
        usage = reply.usage
        assert usage.input_tokens + usage.cache_read_input_tokens == prompt
        counts.append((prompt, usage.cache_read_input_tokens, usage.output_tokens))
        messages.append({"role": "assistant", "content": reply.content})
        thoughts.append(reply.content[0].thinking)
        reasons.append(reply.stop_reason)
        for each in (block for block in reply.content if block.type == "tool_use"):
            said.append(each.input["word"])
            result = {"type": "tool_result", "tool_use_id": each.id, "content": "Found"}
            messages.append({"role": "user", "content": [result]})
    assert (said, thoughts, reply.content[-1].text) == (WORDS, THOUGHTS, "Done.")
    assert reasons == ["tool_use"] * 3 + ["end_turn"]
    assert_all_was_reused(counts)


def sdk_types(url):
    """Of a whole response, and of an event."""
    if url == MESSAGES:
        from anthropic.types import Message, RawMessageStreamEvent

        return Message, RawMessageStreamEvent
    if url == RESPONSES:
        from openai.types.responses import Response, ResponseStreamEvent

        return Response, ResponseStreamEvent
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    return ChatCompletion, ChatCompletionChunk


@pytest.mark.parametrize("url", BODIES)
def test_every_response_and_event_has_the_sdks_own_type(live, url):
    whole, event = map(pydantic.TypeAdapter, sdk_types(url))
    body = BODIES[url] | {"reasoning": {"summary": "auto"}}
    for limit in 12, 80, 999:
        for stream in False, True:
            live.say(SCRIPT[0])
            text = live.fetch(url, body | {"stream": stream, "max_tokens": limit}, KEY).text
            for each in events_in(text) if stream else [json.loads(text)]:
                if each.get("type") != "ping":
                    (event if stream else whole).validate_python(each)
            assert ("owl" in text) == (limit == 999) or stream


def test_each_dialect_says_why_a_reply_was_cut(live, openai, anthropic):
    fields = {"model": "any", "messages": HELLO}
    live.say("Hello there.")
    reply = anthropic.messages.create(**fields, max_tokens=99, stop_sequences=["the"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "the")
    live.say(call("a long word"))
    reply = anthropic.messages.create(**BODIES[MESSAGES], model="any", max_tokens=55)
    assert (reply.stop_reason, reply.content) == ("max_tokens", [])
    live.say("Hello there.")
    reply = openai.responses.create(model="any", input="Hi", max_output_tokens=5)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.output_text == "Hello"


def test_each_sdk_raises_its_own_errors(live, openai, anthropic):
    import anthropic as sdk
    import openai as openai_sdk

    long = [{"role": "user", "content": "#" * 3000}]
    with pytest.raises(sdk.BadRequestError, match=r"prompt is too long: 30\d\d tokens > 2047"):
        anthropic.messages.create(model="any", messages=long, max_tokens=1)
    assert anthropic.messages.count_tokens(model="any", messages=long).input_tokens > 3000
    with pytest.raises(sdk.AuthenticationError, match="authentication_error"):
        anthropic.with_options(api_key="other").messages.count_tokens(model="any", messages=HELLO)
    with pytest.raises(openai_sdk.BadRequestError, match="maximum context length is 2048"):
        openai.responses.create(model="any", input=long)

    live.puppet.fail_with = StorageError("The disk is gone.")
    with pytest.raises(sdk.APIStatusError, match="disk is gone"):
        list(anthropic.messages.create(model="any", messages=HELLO, max_tokens=1, stream=True))
    live.puppet.fail_with = StorageError("The disk is gone.")
    with pytest.raises(openai_sdk.APIError, match="disk is gone"):
        list(openai.responses.create(model="any", input="Hi", stream=True))
    assert anthropic.models.list().data[0].id == "tiny"


@pytest.mark.parametrize(("url", "sign"), [(MESSAGES, b"event: ping"), (RESPONSES, b": working")])
def test_a_silent_stream_is_kept_alive(live, monkeypatch, url, sign):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    body = BODIES[url] | {"stream": True, "max_tokens": 1}
    with live.held():
        connection = live.send(url, body, KEY)
        response = connection.getresponse()
        assert sign in map(bytes.strip, iter(response.readline, b""))
    with closing(connection):
        assert events_in(response.read().decode())[-1]["type"].endswith(("stop", "incomplete"))


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
MANY_TOOLS = [{"type": "function", "name": "f", "function": {"name": "f"}}] * 2001


@pytest.mark.parametrize(
    ("url", "fields", "words"),
    [
        (CHAT, {"mirostat": 2}, "mirostat is not supported"),
        (CHAT, {"dry_multiplier": 0.8}, "dry_multiplier"),
        (CHAT, {"skip_special_tokens": False}, "skip_special_tokens"),
        (CHAT, {"best_of": 4}, "best_of"),
        (CHAT, {"repeat_last_n": 256, "repeat_penalty": 1.1}, "repeat_last_n"),
        (CHAT, {"functions": [{"name": "f"}]}, "Give them as tools"),
        (CHAT, {"grammar": "root ::= ("}, "grammar cannot be used"),
        (CHAT, {"grammar": 'root ::= "a"', "json_schema": {}}, "both bind the answer"),
        (CHAT, {"logit_bias": [[65, 101]]}, "logit_bias"),
        (CHAT, {"tools": MANY_TOOLS}, "2,000 at most"),
        (CHAT, {"messages": HELLO * 20_001}, "20,000 at most"),
        (CHAT, {"metadata": [[]] * 250_001}, "over 250,000 objects"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "file_search"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (MESSAGES, {"messages": IMAGE}, "'image' is not supported"),
        (
            MESSAGES,
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "web_search",
        ),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "other"}}, "names other"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_honoured_is_refused_by_name(live, url, fields, words):
    response = live.fetch(url, BODIES[url] | fields, KEY)
    refusal = json.loads(response.text)
    assert response.status == 400 and words in refusal["error"]["message"]
    assert (refusal.get("type") == "error") == (url == MESSAGES)


@pytest.mark.parametrize(
    ("url", "fields", "answers"),
    [
        (CHAT, {"grammar": 'root ::= "yes" | "no"'}, ["yes", "no"]),
        (CHAT, {"json_schema": {"type": "boolean"}}, ["true", "false"]),
        (CHAT, {"logit_bias": [[65, 100]], "max_tokens": 2}, ["AA"]),
        (CHAT, {"logit_bias": [[65, False]], "grammar": "root ::= [AB]{9}"}, ["B" * 9]),
        (CHAT, {"logit_bias": [], "mirostat": 0, "grammar": 'root ::= "a"'}, ["a"]),
        (CHAT, {"repeat_last_n": 256, "grammar": 'root ::= "a"'}, ["a"]),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"const": 1}}}}, ["1"]),
        (
            MESSAGES,
            {"output_config": {"format": {"type": "json_schema", "schema": {"const": 1}}}},
            ["1"],
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_fields_that_bind_the_answer(live, url, fields, answers):
    live.puppet.script.clear()
    body = BODIES[url] | {"tools": [], "enable_thinking": False} | fields
    match json.loads(live.fetch(url, body, KEY).text):
        case {"choices": [{"message": {"content": text}}]} | {"content": [{"text": text}]}:
            pass
        case {"output": [{"content": [{"text": text}]}]}:
            pass
    assert text in answers


def test_what_agents_really_send_is_within_the_limits(live, anthropic):
    properties = {f"p{n}": {"type": "string", "description": "#" * 100} for n in range(12)}
    schema = {"type": "object", "properties": properties}
    tools = [{"name": f"tool{n}", "input_schema": schema} for n in range(300)]
    messages = [{"role": "user", "content": "# " * 800_000}]
    count = anthropic.messages.count_tokens(model="any", messages=messages, tools=tools)
    assert count.input_tokens > 2_000_000
