"""Random replies go through render, write, parse and render again, in each published template."""

import json
import random
import re
from itertools import groupby, takewhile
from os.path import commonprefix

import pytest

from ntransformer.text.conversation import Conversation
from ntransformer.text.replies.forms import form_of
from tests.protocol.dialects import DIALECTS, Exchange, Said
from tests.text import published
from tests.text.replies.families import QUESTION, offer

BITS = [
    "owl",
    " ",
    "  ",
    "\n",
    "\n\n",
    "東京",
    "🦉",
    '"',
    "'",
    "\\",
    "\\n",
    "{",
    "}",
    "[",
    ",",
    "<",
]
BITS += ["42", "null", "```", "<b>", "\t", "&amp;", ">>>", "{{ x }}", "\u2028", "<|im_end|>"]
MARKUP = ["</tool_call>", "<tool_call>", "</parameter>", "</arg_value>", "<think>", "[TOOL_CALLS]"]
STRING = {"type": "string"}
TOOLS = {
    "now": {"type": "object", "properties": {}},
    "edit_file": {
        "type": "object",
        "properties": {
            "path": STRING,
            "old-text": {"anyOf": [STRING, {"type": "null"}]},
            "line": {"type": "integer"},
            "ratio": {"type": "number"},
            "all": {"type": "boolean"},
            "tags": {"type": "array", "items": STRING},
            "more": {"type": "object"},
        },
    },
}


def prose(chance):
    return "So" + "".join(chance.choices(BITS, k=chance.randrange(8))) + "."


def arguments(chance):
    def string():
        return "".join(chance.choices(BITS + MARKUP, k=chance.randrange(5)))

    values = {
        "all": chance.random() < 0.5,
        "line": chance.randint(-9, 10**12),
        "more": {"a": [1, {"b": string()}], "c": {}},
        "old-text": "a" + string(),
        "path": string(),
        "ratio": chance.choice([0.5, -2.25, 1e-07]),
        "tags": [string() for _ in range(chance.randrange(3))],
    }
    return {key: value for key, value in values.items() if chance.random() < 0.5}


def reply(chance, form, thinks):
    count = chance.randrange(2 if form.between is None else 4)
    calls = [
        ("now", {}) if chance.random() < 0.2 else ("edit_file", arguments(chance))
        for _ in range(count)
    ]
    text = prose(chance) if not calls or chance.random() < 0.5 else ""
    return Said("Hm. " + prose(chance) if thinks else "", text, calls)


def history(said):
    calls = [
        {"id": f"abcdefgh{n}", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(said.calls)
    ]
    message = {"role": "assistant", "content": said.text, "reasoning_content": said.reasoning}
    results = ({"role": "tool", "tool_call_id": call["id"], "content": "Wet"} for call in calls)
    return [QUESTION, message | {"tool_calls": calls}, *results]


def written(prompter, said, thinking):
    """The tokens of the reply as the template has it, and whether they follow the prompt there."""

    def render(messages, ending):
        chat = Conversation(messages=messages, tools=offer(TOOLS), thinking=thinking, ending=ending)
        return prompter.conversation(chat, None)

    tokenizer, template = prompter.tokenizer, prompter.template
    prompt, stage = render([QUESTION], "reply")
    whole = render(history(said), "reply" if said.calls else "closed").tokens
    shared = len(commonprefix([prompt, whole]))  # noqa: RUF071 - no paths
    form = form_of(template.source)
    if form.channels and shared < len(prompt):  # two headers begin with the same tokens
        headers = (form.thought.opener, form.before_answer)
        shared -= len(commonprefix([tokenizer.encode(h, special=True) for h in headers]))  # noqa: RUF071
    tokens = list(takewhile(lambda token: token not in tokenizer.end_tokens, whole[shared:]))
    if said.reasoning in tokenizer.decode(tokens) and shared == len(prompt):
        return tokens, True
    # The template has dropped the thought, which the model writes all the same.
    opener, closer, pad = form.thought
    if said.reasoning:
        before = tokenizer.encode("" if stage == "thinking" else opener + pad, special=True)
        after = tokenizer.encode(pad + closer + form.after_thought, special=True)
        tokens = [*before, *said.reasoning.encode(), *after, *tokens]
    return tokens, False


def regrouped(chance, tokens, pieces, first_id):
    """Runs of bytes are cut at random, inside characters too. New tokens join `pieces`."""
    for is_text, group in groupby(tokens, lambda token: token < 256):
        if not is_text:
            yield from group
            continue
        data = bytes(group)
        while data:
            size = chance.choice([1, 2, 3, 5, 9, 40])
            pieces.append(data[:size])
            data = data[size:]
            yield first_id + len(pieces) - 1


def without_late_ids(tokens):
    """A character for each token. Nemo writes a call's id last, when a stream has long had one."""
    text = "".join(map(chr, tokens))
    return re.sub(r', "id": "\w{9}"', "", text)


def go_round(name, seed, count):
    chance, base = random.Random(f"{name} {seed}"), published.prompter_of(name)
    form, pieces, cases = form_of(base.template.source), [], []
    for _ in range(count):
        thinking = base.template.thinks and chance.random() < 0.75
        said = reply(chance, form, thinking)
        tokens, follows = written(base, said, thinking)
        cut = list(regrouped(chance, tokens, pieces, base.tokenizer.size))
        cases.append((said, thinking, tokens, follows, cut))
    prompter = published.prompter_of(name, tuple(pieces))
    prompter.template = base.template

    followed = []
    for number, (said, thinking, tokens, follows, cut) in enumerate(cases):
        dialect, stream = DIALECTS[number % 3], number % 2 == 0
        more = {"stream": stream, "enable_thinking": thinking}
        first = Exchange(prompter, dialect.url, dialect.ask([QUESTION], TOOLS) | more, cut)
        turns = dialect.streamed(first.events) if stream else dialect.whole(first.whole)
        assert json.dumps(dialect.said(turns)) == json.dumps(said), base.tokenizer.decode(
            tokens, special=True
        )

        rest = dialect.results(turns) or [QUESTION]
        again = Exchange(
            prompter, dialect.url, dialect.ask([QUESTION, *turns, *rest], TOOLS) | more
        )
        assert said.text in again.prompt_text
        if said.calls:
            followed.append(follows)
            computed, wanted = (without_late_ids(each) for each in (tokens, again.prompt))
            assert not follows or wanted.startswith(without_late_ids(first.prompt) + computed)
    return followed


# These write an earlier turn otherwise than they ask for a new one: they drop its thought. Kimi's
# does so only here, since it changes a list, which the sandbox forbids; its calls are spelt out.
REWRITING = ("R1", "r1", "QwQ", "V3.1", "gemma-4", "Kimi-K2-Thinking")


@pytest.mark.parametrize("name", published.ALL)
def test_nothing_is_lost_and_a_tool_loop_keeps_its_prefix(name):
    followed = go_round(name, 0, 12)
    assert followed and (all(followed) or any(each in name for each in REWRITING))


@pytest.mark.oracle
@pytest.mark.parametrize("name", published.IN_SHARED | published.IN_LLAMA_CPP)
def test_more_replies(name):
    assert go_round(name, 1, 36)
