"""Each family's markers, and a way to have a reply written with no model."""

import json
from typing import NamedTuple

import numpy as np

from ntransformer.engine.chat import ChatRequest, prepare
from ntransformer.engine.generation import Generation
from ntransformer.text.replies.events import Arguments, CallEnd, CallStart, gather
from ntransformer.text.replies.forms import form_of
from ntransformer.text.replies.outset import Outset
from ntransformer.text.replies.reader import ReplyReader
from ntransformer.text.tokenizer import Tokenizer
from tests.text.vocabularies import NORMAL, byte_pairs, spell


class Family(NamedTuple):
    sign: str
    """Stands for the template, where only its form is wanted."""
    control: str
    """The last one ends a turn."""
    tags: str = ""

    def metadata(self, pieces=()):
        """`pieces` become tokens too, after all the others."""
        metadata = byte_pairs(("<s>", *self.control.split()), self.tags.split())
        metadata["tokenizer.ggml.tokens"] += map(spell, pieces)
        kinds = metadata["tokenizer.ggml.token_type"]
        metadata["tokenizer.ggml.token_type"] = np.append(kinds, [NORMAL] * len(pieces))
        return metadata


_THINK, _CALL = "<think> </think>", "<tool_call> </tool_call>"
_CHATML = "<|im_start|> <|im_end|>"
_MISTRAL = "[INST] [/INST] [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] [TOOL_RESULTS] </s>"
_GLM = (
    "<|assistant|> <|user|> <|observation|>",
    f"{_THINK} {_CALL} <arg_key> </arg_key> <arg_value> </arg_value>",
)
_DEEPSEEK = (
    "<｜Assistant｜> <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> "
    "<｜tool▁call▁end｜> <｜tool▁calls▁end｜> <｜end▁of▁sentence｜>"
)
_LLAMA = "<|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|> <|eot_id|>"

QWEN = Family("<tool_call>", _CHATML, f"{_THINK} {_CALL}")
UNTAGGED = Family("<tool_call>", _CHATML)
CODER = Family("<parameter=", _CHATML, f"{_THINK} {_CALL}")
GLM_46, GLM_47 = Family("<arg_key>", *_GLM), Family("</arg_key><arg_value>", *_GLM)
LLAMA = Family("<|start_header_id|>", _LLAMA)
FUNCTIONARY = Family("<function=", _LLAMA)
RECIPIENTS = Family(">>>all", _LLAMA)
NEMO, SMALL = Family("[TOOL_CALLS]", _MISTRAL), Family("[CALL_ID]", _MISTRAL)
MINISTRAL = Family("[ARGS]", _MISTRAL)
GRANITE = Family("<|tool_call|>", "<|start_of_role|> <|end_of_role|> <|tool_call|> <|end_of_text|>")
GRANITE_4 = Family("<tool_call>", "<|start_of_role|> <|end_of_role|> <|end_of_text|>", _CALL)
R1, V31 = (
    Family("<｜tool▁sep｜> ```json", _DEEPSEEK, _THINK),
    Family("<｜tool▁sep｜>", _DEEPSEEK, _THINK),
)
GEMMA = Family(
    "<|tool_call>",
    "<|turn> <|tool_response> <turn|>",
    '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
)
HARMONY = Family(
    "<|channel|>", "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>"
)
KIMI = Family(
    "<|tool_call_argument_begin|>",
    "<|im_middle|> <|im_end|>",
    f"{_THINK} <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
    "<|tool_call_argument_begin|> <|tool_call_end|>",
)
MUSE = Family("<atem:invoke", "<|start|> <|message|> <|eom|> <|eot|>")
INKLING = Family(
    "<|content_invoke_tool_json|>",
    "<|message_model|> <|content_thinking|> <|content_text|> <|content_invoke_tool_json|> "
    "<|end_message|> <|content_model_end_sampling|>",
)

FIND = {"type": "object", "properties": {"word": {"type": "string"}, "top": {"type": "integer"}}}
TOOLS = {"now": {"type": "object", "properties": {}}, "find": FIND}
QUESTION = {"role": "user", "content": "Rain?"}


class Spelt(str):
    """Text that the model writes in plain characters, even where a marker looks the same."""


def parts_of(tokenizer, text):
    """Markers as ids, and the rest as bytes. The text may be a list, of which some is `Spelt`."""
    for stretch in [text] if isinstance(text, str) else text:
        for part in [stretch] if isinstance(stretch, Spelt) else tokenizer.split_markers(stretch):
            yield part.encode() if isinstance(part, str) else part


def cut_into_tokens(family, text, sizes):
    """A tokenizer, and the text in tokens that are as many bytes long as `sizes()` says."""
    base, pieces, tokens = Tokenizer(family.metadata()), [], []
    for part in parts_of(base, text):
        while isinstance(part, bytes) and part:
            size = sizes()
            tokens.append(base.size + len(pieces))
            pieces.append(part[:size])
            part = part[size:]
        tokens += [part] * isinstance(part, int)
    return Tokenizer(family.metadata(pieces)), tokens


def outcome(events):
    """The reasoning, the content and the calls. An unfinished call's arguments stay text."""
    under_way = None
    for event in events:
        assert getattr(event, "text", "-"), "an event with no text"
        assert isinstance(event, Arguments | CallEnd) == (under_way is not None)
        assert under_way in (None, getattr(event, "index", None))
        under_way = event.index if isinstance(event, CallStart | Arguments) else None
    assert under_way is None
    reasoning, content, calls = gather(events)
    return reasoning, content, [(call.name, _arguments(call)) for call in calls]


def _arguments(call):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    try:
        value = json.loads(call.arguments, parse_constant=refuse)
    except ValueError:
        assert call.arguments and not call.finished
        return call.arguments
    assert call.finished and isinstance(value, dict)
    return value


def events_of(family, text, size=1, *, cut=False, stop=(), one_call=False, tools=TOOLS, **outset):
    tokenizer, tokens = cut_into_tokens(family, text, lambda: size)
    outset = Outset(form=form_of(family.sign), tools=tools, **outset)
    reader = ReplyReader(tokenizer, outset, stop, one_call=one_call)
    events = [event for token in tokens if not reader.done for event in reader.push(token)]
    return events + reader.end(cut=cut)


def read(family, text, **keywords):
    """What a reply comes to, which no way of cutting it into tokens may change."""
    outcomes = [outcome(events_of(family, text, size, **keywords)) for size in (1, 3, 10**6)]
    assert outcomes == outcomes[:1] * 3
    return outcomes[0]


def offer(tools=TOOLS, **fields):
    functions = ({"name": name, "parameters": each, **fields} for name, each in tools.items())
    return [{"type": "function", "function": function} for function in functions]


def answer(prompter, choose, messages=(QUESTION,), max_tokens=2000, **request):
    """`choose` picks each token, given logits that are 0 for those allowed."""
    chat = prepare(prompter, ChatRequest(messages=list(messages), **request), 10**6)
    generation = Generation(prompter, 10**6, chat, {"max_tokens": max_tokens})
    sequence, events, reason = generation.sequence, [], None
    while not reason:
        logits = np.zeros(prompter.tokenizer.size, np.float32)
        for processor in sequence.request.processors:
            processor(logits, sequence.tokens[len(chat.tokens) :])
        delta = generation.absorb(sequence.accept(choose(logits), None, None))
        events += delta.events
        reason = delta.finish_reason
    result = generation.result()
    assert gather(events) == (result.reasoning, result.text, result.tool_calls)
    return result, outcome(events)


def dictate(tokenizer, text):
    """A model that writes the text, all of which must be allowed, and ends."""
    tokens = []
    for part in parts_of(tokenizer, text):
        tokens += [part] if isinstance(part, int) else part
    script = enumerate([*tokens, tokenizer.eos])

    def choose(logits):
        at, token = next(script)
        assert logits[token] == 0, (
            f"not allowed after {tokenizer.decode(tokens[:at], special=True)!r}"
        )
        return token

    return choose
