"""Generated schemas and tool sets: each is refused with a reason, or gives output that validates.

    python -m tests.schemas.fuzz 10000

A case is a request to the server's parser, answered with random logits in a model's place.
"""

import json
import random
import re
import sys
import time
import warnings
from collections import Counter
from functools import cache

import numpy as np
from jsonschema import Draft202012Validator, validators
from referencing import Registry

from ntransformer.decoding.sampling import GREEDY
from ntransformer.engine.prompts import Prompter
from ntransformer.errors import InputError
from ntransformer.protocol.request_parser import CHAT, TEXT, RequestParser
from tests.schemas import generate
from tests.text.published import IN_SHARED, family_of, source_of
from tests.text.vocabularies import byte_pairs

KINDS = ["everyday"] * 8 + ["wild"] * 9 + ["malformed"] * 2 + ["outsized"]
MERGES = ['" ,', '" }', '" :', "] }", "} }", "1 ,", "< /", "a b", '" ]']
MAX_TOKENS = 1500


@cache
def parser(family):
    _, control, tags = family_of(family)
    metadata = byte_pairs(("<s>", *control.split()), tags.split(), MERGES)
    prompter = Prompter(metadata, pre=None, chat_template=source_of(family))
    return RequestParser("m", prompter, 1 << 20, {}), prompter.tokenizer


def case(seed):
    """Its kind, the family, the route, the body, and the schemas by tool or under None."""
    chance = random.Random(seed)
    kind, family = chance.choice(KINDS), chance.choice(list(IN_SHARED))
    make, chat = getattr(generate, kind), {"messages": [{"role": "user", "content": "Go."}]}
    if chance.random() < 0.5:
        schema = make(chance)
        body = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        url, more = chance.choice([(CHAT, chat), (TEXT, {"prompt": "Go."})])
        return kind, family, url, body | more, {None: schema}
    names = chance.sample(["find", "find_all", "f", "mcp__files__read", "a.b", "get-it"], 3)
    first = generate.wild(chance, of_object=True) if kind == "wild" else make(chance)
    if kind == "outsized":
        defs = {"$defs": first.pop("$defs", {})}
        first = {"type": "object", "properties": {"x": first}, "required": ["x"], **defs}
    others = (generate.everyday(chance) for _ in range(chance.randrange(3)))
    schemas = dict(zip(names, [first, *others], strict=False))
    tools = [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()
    ]
    named = {"type": "function", "function": {"name": names[0]}}
    body = chat | {"tools": tools, "tool_choice": chance.choice(["required", named])}
    return kind, family, CHAT, body, schemas


def answer(family, url, body, seed):
    """The choice, from a model that knows only to close what it has opened, sooner or later."""
    requests, tokenizer = parser(family)
    builder = requests.begin(url, json.loads(json.dumps(body)) | {"max_tokens": MAX_TOKENS}, 0)
    yield "begun"
    (generation,), chance = builder.generations, np.random.default_rng(seed)
    pieces = [tokenizer.piece(token, special=True) for token in range(tokenizer.size)]
    leaning = np.array([2.0 * (piece[0] < 128) for piece in pieces], np.float32)
    closing = np.array([piece[:1] in b'"]},\n<>@' for piece in pieces], np.float32)
    closing[list(tokenizer.markers.values())] = 2
    closing[[ord("]"), ord("}")]] = 1.3
    urge, written = chance.uniform(0, 2), ""
    while not builder.done:
        urge = min(urge + 0.02, 4.5)
        row = leaning + urge * closing + chance.gumbel(size=len(pieces)).astype(np.float32)
        # A closing tag is too long to be hit upon.
        if (at := written.rfind("<", -14)) >= 0:
            for tag in ("</parameter>", "</arg_value>", "</think>"):
                if tag.startswith(written[at:]) and tag != written[at:]:
                    row[pieces.index(tag[len(written) - at].encode())] += 8
        elif written.endswith("\n"):
            row[ord("<")] += 4
        update = generation.sequence.accept(0, GREEDY, row[None])
        written += "".join(pieces[token].decode("latin-1") for token in update.tokens)
        builder.absorb(generation.absorb(update))
    yield builder.response()["choices"][0]


def outcome(seed):
    """The kind of case, what came of it, and any reason. Raises if the promise is broken."""
    kind, family, url, body, schemas = case(seed)
    stages, stage = answer(family, url, body, seed), "refused"
    try:
        next(stages)
        stage = "ended with a reason"
        choice = next(stages)
    except InputError as error:
        return kind, stage, str(error)
    if choice["finish_reason"] == "length":
        return kind, "cut by length", ""
    if None in schemas:
        written = [(None, choice["text"] if url == TEXT else choice["message"]["content"])]
    else:
        calls = [call["function"] for call in choice["message"]["tool_calls"]]
        written = [(call["name"], call["arguments"]) for call in calls]
    assert written
    for name, text in written:
        value, schema = json.loads(text, parse_constant=_not_json), schemas[name]
        if kind == "malformed" and not _is_well_formed(schema):
            return kind, "JSON, for a schema that jsonschema cannot read", ""
        oracle = validators.validator_for(schema, Draft202012Validator)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            oracle(schema, registry=Registry()).validate(value)
    return kind, "valid", ""


def _not_json(name):
    raise AssertionError(f"{name} is not JSON")


def _is_well_formed(schema):
    return Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema)


def _gist(reason):
    """Without the names and places, so that like reasons are counted together."""
    reason = re.sub(r"^.*?(be used|be kept): ", "", reason.rpartition(". ")[0] or reason)
    return re.sub(r"(?s)#\S*|'.*'|\".*\"| at \$.*|(?<=pattern ).* (?=has)|\(.*", "_", reason)[:90]


def main(count, first=0):
    counts, reasons, slowest = Counter(), Counter(), (0, 0)
    for seed in range(first, first + count):
        began = time.perf_counter()
        try:
            kind, result, reason = outcome(seed)
        except Exception as error:
            kind, result, reason = case(seed)[0], "FAULT", ""
            print(f"seed {seed}: {error!r:.300}", flush=True)
        slowest = max(slowest, (time.perf_counter() - began, seed))
        counts[kind, result] += 1
        if reason:
            reasons[kind, result, _gist(reason)] += 1
    for table in (reasons, counts):
        print(*(f"{n:6} {': '.join(key)}" for key, n in sorted(table.items())), "", sep="\n")
    print("The slowest took {:.1f} s, with seed {}.".format(*slowest))
    return any(result == "FAULT" for _, result in counts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
