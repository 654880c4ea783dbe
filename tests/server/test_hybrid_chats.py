"""What a recurrent hybrid computes again of a long chat, as its clients see it."""

import random
from collections import deque
from itertools import takewhile
from operator import eq
from string import ascii_uppercase

import pytest

from tests.server.live import serving
from tests.server.test_openai import connect, openai  # noqa: F401 - a fixture
from tests.support.tiny import write_tiny

# ruff: noqa: F811 - the fixture's name is an argument too

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if KEEP and m.reasoning_content %}<think>\n{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>{{ '\n' }}"
)


@pytest.fixture(
    scope="module",
    params=[pytest.param("keeps reasoning", marks=pytest.mark.slow), "drops reasoning"],
)
def live(request, tmp_path_factory, cache_home):
    path = tmp_path_factory.mktemp("hybrid") / "tiny.gguf"
    write_tiny(path, family="qwen35", width=64, ffn=64, heads=2, kv_heads=1, context=8192)
    template = TURNS.replace("KEEP", str(request.param == "keeps reasoning").lower())
    with serving(path, chat_template=template, ctx_size=8192) as server:
        server.keeps_reasoning = request.param == "keeps reasoning"
        yield server


class Chat:
    def __init__(self, live, client, seed):
        self.live, self.client, self.rng = live, client, random.Random(seed)
        roles = ["user", "assistant"] * 4
        self.messages = [{"role": role, "content": self.text(490)} for role in roles]
        self.seen = []

    def text(self, length):
        return "".join(self.rng.choices(ascii_uppercase, k=length))

    def turn(self):
        """The prompt's tokens that the model had not seen, and those that it computed."""
        live, thought, answer = self.live, self.text(100), self.text(70)
        self.messages.append({"role": "user", "content": self.text(self.rng.choice([5, 90]))})
        prompt = live.engine.prompter.template.encode(self.messages)
        tokenizer = live.engine.prompter.tokenizer
        said = tokenizer.encode(f"{thought}</think>{answer}")
        live.puppet.script = deque([*said, tokenizer.eos])
        live.puppet.rows.clear()
        response = self.client.chat.completions.create(model="x", messages=self.messages)
        usage, reply = response.usage, response.choices[0].message
        assert (reply.reasoning_content, reply.content) == (thought, answer)
        computed = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
        assert sum(live.puppet.rows) == computed + usage.completion_tokens
        new = len(prompt) - sum(takewhile(bool, map(eq, prompt, self.seen)))
        self.seen = prompt + said
        self.messages.append({"role": "assistant", "content": answer, "reasoning_content": thought})
        assert usage.prompt_tokens == len(prompt) >= 4000
        return new, computed


def test_two_chats_that_take_turns_keep_their_prefixes_through_edits(openai, live):
    with connect(openai, live) as client:
        chats = [Chat(live, client, seed) for seed in range(2)]
        assert [chat.turn()[1] >= 4000 for chat in chats] == [True, True]
        for chat in chats * 3:
            new, computed = chat.turn()
            assert new < (130 if live.keeps_reasoning else 210)
            assert computed <= new + 64
        for chat, edited in zip(chats, (4, 6), strict=True):
            chat.messages[edited]["content"] = "Something else."
            new, computed = chat.turn()
            assert new > 1000 and new < computed <= new + 1024
