"""Replies that a grammar, a schema or a budget binds, in each published template."""

import json

import numpy as np
import pytest

from ntransformer.engine.chat import Named
from ntransformer.engine.prompts import Prompter
from ntransformer.errors import InputError
from ntransformer.text.replies.forms import form_of
from tests.text.published import ALL, case, prompter_of
from tests.text.replies.families import QUESTION, TOOLS, answer, dictate, offer
from tests.text.vocabularies import sentence_pieces

OWL = {"word": "owl", "top": 3}
ONLY_OWL = {
    "type": "object",
    "properties": {"word": {"enum": ["owl"]}, "top": {"const": 3}},
    "required": ["word", "top"],
    "additionalProperties": False,
}
QWEN, CODER = "Qwen-Qwen3-0.6B", "Qwen3-Coder"
THINKERS = [case(QWEN), case("GLM-4.6"), case("openai-gpt-oss-120b"), case("Qwen3.5-4B")]


def at_random(prompter, seed=0):
    """Marks are likely, so that a thought both begins and ends."""
    chance = np.random.default_rng(seed)
    weights = np.where(np.arange(prompter.tokenizer.size) < 256, 0, 4)
    if "<think>" not in prompter.tokenizer.markers:
        weights[ord("<")] = -99
    return lambda logits: int((logits + weights + chance.gumbel(size=len(logits))).argmax())


def call(prompter, arguments):
    form = form_of(prompter.template.source)
    return form.write([("find", arguments)]).removeprefix(form.primed)


@pytest.mark.parametrize("name", ALL)
def test_whatever_a_grammar_allows_is_read_back(name):
    prompter, tools = prompter_of(name), offer({"find": ONLY_OWL})
    choose = at_random(prompter)
    for thinking in None, False:
        forced = answer(prompter, choose, tools=tools, tool_choice="required", thinking=thinking)
        assert forced[1][1:] == ("", [("find", OWL)])
        bound = answer(prompter, choose, schema=ONLY_OWL, thinking=thinking)
        assert json.loads(bound[0].text) == OWL
    assert answer(prompter, choose, grammar='root ::= "yes" | "no"')[0].text in ("yes", "no")


@pytest.mark.parametrize("name", ALL)
def test_a_forced_call_may_be_written_as_the_template_does(name):
    prompter = prompter_of(name)
    choose = dictate(prompter.tokenizer, call(prompter, OWL))
    request = {"tools": offer(), "tool_choice": Named("find"), "thinking": False}
    assert answer(prompter, choose, **request)[1] == ("", "", [("find", OWL)])


@pytest.mark.parametrize("name", [QWEN, CODER])
@pytest.mark.parametrize(
    ("rule", "value"), [({"uniqueItems": True}, [1, 1]), ({"not": {"const": [2]}}, [2])]
)
def test_a_keyword_that_no_grammar_holds_is_checked_at_the_end(name, rule, value):
    prompter = prompter_of(name)
    tools = offer({"find": {"properties": {"x": {"type": "array", **rule}}}})

    def writes(x):
        choose = dictate(prompter.tokenizer, call(prompter, {"x": x}))
        return answer(prompter, choose, tools=tools, tool_choice="required")[1][2]

    assert writes([1, 2]) == [("find", {"x": [1, 2]})]
    with pytest.raises(InputError, match=f"tool find could not be kept.*{next(iter(rule))}"):
        writes(value)


@pytest.mark.parametrize("name", [QWEN, CODER])
def test_a_number_past_a_double_stays_strict_json(name):
    prompter = prompter_of(name)
    choose = dictate(prompter.tokenizer, call(prompter, {"x": 7}).replace("7", "1e999"))
    tools = offer({"find": {"properties": {"x": {"type": "number"}}}})
    result, _ = answer(prompter, choose, tools=tools, tool_choice="required")
    assert result.tool_calls[0].arguments == '{"x": 1e999}'


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", [QWEN, CODER])
def test_a_call_that_the_limit_cuts_is_no_content_and_not_whole(name, choice):
    prompter = prompter_of(name)
    text = call(prompter, OWL)
    before_top = len(prompter.tokenizer.encode(text.partition("top")[0], special=True))
    for limit in 3, before_top:
        request = {"tools": offer(), "tool_choice": choice, "max_tokens": limit}
        result, _ = answer(prompter, dictate(prompter.tokenizer, text), **request)
        assert (result.finish_reason, result.text) == ("length", "")
        assert not any(each.finished for each in result.tool_calls)


@pytest.mark.parametrize("name", [QWEN, CODER, "openai-gpt-oss-120b"])
def test_a_strict_tool_is_bound_from_its_name_on(name):
    prompter = prompter_of(name)
    tools = offer({"find": ONLY_OWL}, strict=True)
    good, bad = (call(prompter, OWL | {"word": word}) for word in ("owl", "cat"))
    assert answer(prompter, dictate(prompter.tokenizer, good), tools=tools)[1][2] == [("find", OWL)]
    with pytest.raises(AssertionError, match="not allowed"):
        answer(prompter, dictate(prompter.tokenizer, bad), tools=tools)
    assert answer(prompter, dictate(prompter.tokenizer, "No."), tools=tools)[0].text == "No."


def test_several_calls_are_forced_only_when_asked_for():
    prompter = prompter_of(QWEN)
    twice = form_of(prompter.template.source).write([("find", OWL), ("now", {})])
    request = {"tools": offer(TOOLS), "tool_choice": "required"}
    both = answer(prompter, dictate(prompter.tokenizer, twice), parallel_calls=True, **request)
    assert both[1][2] == [("find", OWL), ("now", {})]
    with pytest.raises(AssertionError, match="not allowed"):
        answer(prompter, dictate(prompter.tokenizer, twice), **request)


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("bound", [{}, {"grammar": 'root ::= "x"+'}])
def test_a_budget_ends_the_thought_and_the_answer_follows(name, bound):
    prompter = prompter_of(name)
    opener = form_of(prompter.template.source).thought.opener
    opened = prompter.template.render([QUESTION]).rstrip().endswith(opener)
    script = [] if opened else prompter.tokenizer.encode(opener, special=True)

    def choose(logits):
        """It would think for ever."""
        logits[ord("x")] += 1
        return script.pop(0) if script else int(logits.argmax())

    result, _ = answer(prompter, choose, thinking_budget=10, max_tokens=50, **bound)
    assert set(result.reasoning) == set(result.text) == {"x"}
    assert 8 <= len(result.reasoning) <= result.reasoning_tokens <= 10


def test_a_schema_binds_a_prefill_with_what_follows():
    prompter = prompter_of(QWEN)

    def after(text):
        messages = [QUESTION, {"role": "assistant", "content": text}]
        return answer(prompter, at_random(prompter), messages, prefill=True, schema=ONLY_OWL)[0]

    assert after('{"word": "o').text == 'wl", "top": 3}'
    with pytest.raises(InputError, match="breaks the schema"):
        after("Well, ")


def test_tools_that_may_not_be_called_keep_the_prefix():
    prompter = prompter_of(QWEN)
    request = {"tools": offer(), "tool_choice": "none"}
    results = (
        answer(prompter, dictate(prompter.tokenizer, "No."), **each)[0]
        for each in (request, {"tools": offer()})
    )
    assert len({result.stats.prompt_tokens for result in results}) == 1
    with pytest.raises(AssertionError, match="not allowed"):
        answer(prompter, dictate(prompter.tokenizer, call(prompter, OWL)), **request)


def test_a_grammar_adds_no_space_with_sentencepiece():
    prompter = Prompter(sentence_pieces(), pre=None, chat_template="chatml")
    schema = {"const": {"ab": "a ab é"}}
    result, _ = answer(prompter, lambda row: int(np.flatnonzero(row == 0)[-1]), schema=schema)
    assert result.text == '{"ab": "a ab é"}'


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("key", ["age", "name", "names"])
def test_with_tools_and_a_schema_the_model_may_answer_or_call(name, key):
    prompter = prompter_of(name)
    text = json.dumps({key: "Bob"})
    header = form_of(prompter.template.source).before_answer
    for schema in {"type": "object"}, {"properties": {key: {"type": "string"}}, "required": [key]}:
        request = {"tools": offer(), "schema": schema, "thinking": False}
        said, called = (
            answer(prompter, dictate(prompter.tokenizer, each), **request)[1]
            for each in (header + text, call(prompter, OWL))
        )
        assert (said, called) == (("", text, []), ("", "", [("find", OWL)]))
