"""Schemas and grammars: each is refused with a reason, or kept."""

import json

import numpy as np
import pytest

from ntransformer.engine.prompts import Prompter
from ntransformer.errors import InputError
from ntransformer.text.grammar_trial import trial
from ntransformer.text.schema import Schema
from tests.schemas import fuzz, generate
from tests.text.vocabularies import byte_pairs

PROMPTER = Prompter(byte_pairs(), pre=None, chat_template="chatml")


def allows(guide, text):
    drawn = []
    for token in (*PROMPTER.tokenizer.encode(text, special=True), PROMPTER.tokenizer.eos):
        logits = np.zeros(PROMPTER.tokenizer.size, np.float32)
        try:
            guide(logits, drawn)
        except InputError:
            return False
        if logits[token]:
            return False
        drawn.append(token)
    return True


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 300), marks=pytest.mark.slow)])
def test_generated_schemas_are_refused_or_kept(seeds):
    outcomes = [fuzz.outcome(seed) for seed in seeds]
    everyday = [result for kind, result, _ in outcomes if kind == "everyday"]
    assert "refused" not in everyday and everyday.count("valid") > 0.8 * len(everyday)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (generate.chain(1000), "chain longer than the limit of 200"),
        (generate.chain(1000, lambda ref: ref), "chain longer than the limit of 200"),
        (generate.nested(500), "nests deeper than the limit of 100"),
        ({"enum": list(range(300_000))}, "more than the limit of 200,000 values"),
        ({"type": "array", "minItems": 10**9}, "past the limit of 10,000"),
        ({"pattern": "a{99999}{99999}"}, "repetitions"),
        ({"$ref": "other.json"}, "nothing is fetched"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "without end"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_used_says_why(schema, words):
    with pytest.raises(InputError, match=words):
        PROMPTER.grammars.json_guide(Schema(schema))


def test_a_grammar_that_would_end_the_process_ends_only_a_child():
    assert "stack" in trial(f"start: %json {json.dumps(generate.chain(3000))}")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"items": {"$ref": "#"}, "type": "array"}, "[[[]], []]", "[1]"),
        ({"type": "array", "uniqueItems": True}, "[1, true]", "[1, 1.0]"),
        ({"type": "string", "not": {"const": "a"}}, '"ab"', '"a"'),
        ({"type": "string", "pattern": "^(?!a)[a-c]+$"}, '"ba"', '"ab"'),
        ({"oneOf": [{"type": "integer"}, {"minimum": 5, "type": "number"}]}, "4", "6"),
        ({"type": "number", "multipleOf": 0.1}, "0.3", "0.35"),
        ({"type": "array", "items": [{"const": 1}], "additionalItems": False}, "[1]", "[1, 1]"),
    ],
)
def test_only_a_valid_value_can_end(schema, good, bad):
    assert allows(PROMPTER.grammars.json_guide(Schema(schema)), good)
    assert not allows(PROMPTER.grammars.json_guide(Schema(schema)), bad)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "yes" | "no"', "no", "yesno"),
        ('root ::= [a-z]+ "ing"', "singing", "sings"),
        ('root ::= "(" root ")" | ""  # balanced', "(())", "(()"),
        ('root ::= item{2,3}\nitem ::= [^\\n] "\\u00e9"', "aé東é", "aé"),
        ('root ::= (\n  "a" |\n  "b"\n)* .', "ab\n", ""),
        ('root ::= <think> "a"', "<think>a", "a"),
    ],
)
def test_gbnf(grammar, good, bad):
    lark = f"start: {PROMPTER.grammars.gbnf(grammar)}"
    assert allows(PROMPTER.grammars.guide(lark), good)
    assert not allows(PROMPTER.grammars.guide(lark), bad)


@pytest.mark.parametrize(
    "grammar", ['root ::= "a', "root ::= other", 'a ::= "a"', "root ::= [z-a]", "root ::= (" * 999]
)
def test_gbnf_that_does_not_compile_is_refused(grammar):
    with pytest.raises(InputError, match="grammar cannot be used"):
        PROMPTER.grammars.guide(f"start: {PROMPTER.grammars.gbnf(grammar)}")
