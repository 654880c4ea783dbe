"""A small client of each dialect, which talks to the request parser with no model or socket."""

import json
from typing import NamedTuple

import numpy as np

from ntransformer.protocol.bodies import dump_json
from ntransformer.protocol.request_parser import CHAT, MESSAGES, RESPONSES, RequestParser

CONTEXT = 1 << 20


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list


class Exchange:
    """One request, to which a model writes the given tokens. Each must be allowed."""

    def __init__(self, prompter, url, body, tokens=()):
        parser = RequestParser("m", prompter, CONTEXT, {})
        builder = parser.begin(url, json.loads(json.dumps(body)), 0)
        (generation,) = builder.generations
        sequence = generation.sequence
        self.prompt = list(sequence.request.prompt)
        self.prompt_text = prompter.tokenizer.decode(self.prompt, special=True)
        sent = builder.framing.encode(builder.opening())
        for token in (*tokens, prompter.tokenizer.eos) if tokens else ():
            logits = np.zeros(prompter.tokenizer.size, np.float32)
            for processor in sequence.request.processors:
                processor(logits, sequence.tokens[len(self.prompt) :])
            so_far = prompter.tokenizer.decode(sequence.tokens[len(self.prompt) :], special=True)
            assert logits[token] == 0, f"not allowed after {so_far!r}"
            delta = generation.absorb(sequence.accept(token, None, None))
            sent += builder.framing.encode(builder.absorb(delta))
            if builder.done:
                self.whole = json.loads(dump_json(builder.response()))
                break
        self.events = events_in(sent.decode())


def events_in(stream):
    return [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: {")]


class ChatCompletions:
    url = CHAT

    def ask(self, turns, tools):
        functions = ({"name": name, "parameters": each} for name, each in tools.items())
        return {
            "messages": turns,
            "tools": [{"type": "function", "function": f} for f in functions],
        }

    def whole(self, response):
        return [response["choices"][0]["message"]]

    def streamed(self, events):
        message = {"role": "assistant", "content": ""}
        for delta in (choice["delta"] for event in events for choice in event["choices"]):
            for key in delta.keys() & {"content", "reasoning_content"}:
                message[key] = message.get(key, "") + delta[key]
            for call in delta.get("tool_calls", ()):
                calls = message.setdefault("tool_calls", [])
                if call["index"] == len(calls):
                    calls.append(call)
                else:
                    calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
        return [message]

    def said(self, turns):
        (message,) = turns
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
        return Said(message.get("reasoning_content", ""), message["content"] or "", calls)

    def results(self, turns):
        calls = turns[0].get("tool_calls", ())
        return [{"role": "tool", "tool_call_id": call["id"], "content": "Wet"} for call in calls]


class Responses:
    url = RESPONSES

    def ask(self, turns, tools):
        functions = [{"type": "function", "name": n, "parameters": s} for n, s in tools.items()]
        return {"input": turns, "tools": functions}

    def whole(self, response):
        return response["output"]

    def streamed(self, events):
        items = []
        for event in events:
            match event["type"].removeprefix("response."):
                case "output_item.added":
                    items.append(event["item"])
                case "content_part.added":
                    items[event["output_index"]]["content"].append(event["part"])
                case "output_text.delta" | "reasoning_text.delta":
                    items[event["output_index"]]["content"][0]["text"] += event["delta"]
                case "function_call_arguments.delta":
                    items[event["output_index"]]["arguments"] += event["delta"]
        return items

    def said(self, turns):
        def text(kind):
            return "".join(each["content"][0]["text"] for each in turns if each["type"] == kind)

        calls = [(e["name"], json.loads(e["arguments"])) for e in turns if "arguments" in e]
        return Said(text("reasoning"), text("message"), calls)

    def results(self, turns):
        ids = (each["call_id"] for each in turns if "call_id" in each)
        return [{"type": "function_call_output", "call_id": id, "output": "Wet"} for id in ids]


class Messages:
    url = MESSAGES

    def ask(self, turns, tools):
        return {
            "messages": turns,
            "tools": [{"name": n, "input_schema": s} for n, s in tools.items()],
        }

    def whole(self, response):
        return [{"role": "assistant", "content": response["content"]}]

    def streamed(self, events):
        blocks = []
        for event in events:
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
            elif event["type"] == "content_block_delta":
                block = blocks[event["index"]]
                for key in event["delta"].keys() - {"type"}:
                    block[key] = block.get(key, "") + event["delta"][key]
            elif event["type"] == "content_block_stop" and "partial_json" in blocks[-1]:
                blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
        return [{"role": "assistant", "content": blocks}]

    def said(self, turns):
        blocks = turns[0]["content"]
        reasoning, text = ("".join(b.get(key, "") for b in blocks) for key in ("thinking", "text"))
        return Said(reasoning, text, [(b["name"], b["input"]) for b in blocks if "input" in b])

    def results(self, turns):
        ids = [block["id"] for block in turns[0]["content"] if "id" in block]
        results = [{"type": "tool_result", "tool_use_id": id, "content": "Wet"} for id in ids]
        return [{"role": "user", "content": results}] if ids else []


DIALECTS = ChatCompletions(), Responses(), Messages()
