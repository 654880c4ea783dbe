"""What models write, well and badly, and what it must come to."""

import json
import sys

import pytest

from ntransformer.text.replies.events import Arguments, CallEnd, CallStart, gather
from ntransformer.text.replies.forms import FORMS, form_of
from ntransformer.text.replies.outset import Outset
from ntransformer.text.replies.reader import ReplyReader
from tests.text.replies.families import (
    CODER,
    FUNCTIONARY,
    GEMMA,
    GLM_46,
    GLM_47,
    GRANITE,
    HARMONY,
    INKLING,
    KIMI,
    LLAMA,
    MINISTRAL,
    MUSE,
    NEMO,
    QWEN,
    R1,
    RECIPIENTS,
    SMALL,
    TOOLS,
    UNTAGGED,
    V31,
    Spelt,
    cut_into_tokens,
    events_of,
    read,
)

A = '{"word": "owl"}'
OWL, OWL_3, NOW = ("find", {"word": "owl"}), ("find", {"word": "owl", "top": 3}), ("now", {})
F = "<function=find>\n<parameter=word>\nowl\n</parameter>\n</function>"
IN_JSON = f'<tool_call>\n{{"name": "find", "arguments": {A}}}\n</tool_call>'
IN_CODER = f"<tool_call>\n{F}\n</tool_call>"
IN_GLM = "<tool_call>find<arg_key>word</arg_key><arg_value>owl</arg_value></tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant"
INVOKE = '<atem:invoke name="find"><atem:parameter name="word">owl</atem:parameter></atem:invoke>'
BY_JSON = f'<|content_invoke_tool_json|>{{"name":"find","args":{A}}}<|end_message|>'
FAMILIES = (
    INKLING,
    CODER,
    GLM_47,
    GLM_46,
    QWEN,
    FUNCTIONARY,
    RECIPIENTS,
    LLAMA,
    SMALL,
    MINISTRAL,
    NEMO,
    GRANITE,
    R1,
    V31,
    GEMMA,
    HARMONY,
    MUSE,
    KIMI,
)


def deepseek(*calls):
    text = "".join(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>" for call in calls)
    return f"<｜tool▁calls▁begin｜>{text}<｜tool▁calls▁end｜>"


def coder(*parameters):
    return f"<tool_call>\n<function=find>\n{''.join(parameters)}</function>\n</tool_call>"


def glm(*parameters):
    return f"<tool_call>find{''.join(parameters)}</tool_call>"


def in_tags(family, value):
    if family is CODER:
        return coder(f"<parameter=word>\n{value}\n</parameter>\n")
    return glm(f"<arg_key>word</arg_key><arg_value>{value}</arg_value>")


def written(form, call):
    return form.write([call]).removeprefix(form.primed)


def test_only_the_header_makes_a_call_of_inklings_json():
    text = f'{{"name":"find","args":{A}}}'
    thought = "<|message_model|><|content_thinking|>Hm.<|end_message|>"
    assert read(INKLING, f"{thought}<|message_model|><|content_text|>{text}") == ("Hm.", text, [])
    assert read(INKLING, "<|message_model|>Plainly.<|end_message|>") == ("", "Plainly.", [])


def test_each_form_has_a_family_here():
    assert {id(form_of(family.sign)) for family in FAMILIES} == set(map(id, FORMS))


@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        (HARMONY, f"<|channel|>analysis to=functions.find <|constrain|>json<|message|>{A}", [OWL]),
        (HARMONY, f"<|channel|>commentary to=find <|constrain|>json<|message|>{A}", [OWL]),
        (HARMONY, f"<|channel|>commentary to=functions.find<|constrain|>json<|message|>{A}", [OWL]),
        (HARMONY, f" to=functions.find<|channel|>commentary json<|message|>{A}", [OWL]),
        (
            HARMONY,
            f"<|channel|>commentary to=functions.find<|channel|>commentary<|message|>{A}",
            [OWL],
        ),
        (HARMONY, "<|channel|>commentary to=functions.now<|message|>", [NOW]),
        (INKLING, f"<|message_model|>find{BY_JSON}<|message_model|>{BY_JSON}", [OWL, OWL]),
        (INKLING, '<|content_invoke_tool_json|>{"name": "now"}', [NOW]),
        (MUSE, f" to=find<|message|><atem:function_calls>{INVOKE}{INVOKE}", [OWL, OWL]),
        (MUSE, f" to=find.*<|message|>{INVOKE}<|eom|><|start|>assistant<|message|>", [OWL]),
        (CODER, f"<tool_call>\n{F}\n<function=now>\n</function>\n</tool_call>", [OWL, NOW]),
        (CODER, f"{F}\n{F}", [OWL, OWL]),
        (CODER, coder("<parameter=word>\nowl\n", "<parameter=top>\n3\n</parameter>\n"), [OWL_3]),
        (CODER, coder("<parameter=word>owl<parameter=top>3"), [OWL_3]),
        (CODER, coder("<parameter=word>\nowl\n"), [OWL]),
        (CODER, IN_CODER.replace("</function>\n", "") * 2, [OWL, OWL]),
        (CODER, IN_CODER.partition("</function>")[0], [OWL]),
        (CODER, coder(A), [OWL]),
        (CODER, IN_JSON, [OWL]),
        (GLM_47, IN_GLM.replace("</arg_key>", "</arg_key>  </arg_key>"), [OWL]),
        (
            GLM_47,
            glm("<arg_key>word</arg_key><arg_value>owl<arg_key>top</arg_key><arg_value>3"),
            [OWL_3],
        ),
        (GLM_47, f"<tool_call>now</tool_call>{IN_GLM}", [NOW, OWL]),
        (GLM_46, IN_GLM.replace("><", ">\n<").replace("find", "find\n"), [OWL]),
        (SMALL, f"[TOOL_CALLS]find[CALL_ID]a1b2c3d4e[ARGS]{A}", [OWL]),
        (SMALL, f"[TOOL_CALLS]find[ARGS]{A}[TOOL_CALLS]now{{}}", [OWL, NOW]),
        (
            NEMO,
            f'[TOOL_CALLS] [{{"name": "find", "arguments": {A}, "id": "x"}}, {{"name": "now"}}]',
            [OWL, NOW],
        ),
        (V31, deepseek(f"find<｜tool▁sep｜>{A}", "now<｜tool▁sep｜>{}"), [OWL, NOW]),
        (R1, deepseek(f"function<｜tool▁sep｜>find\n```json\n{A}\n```"), [OWL]),
        (R1, deepseek(f"function<｜tool▁sep｜>find\n```\n{A}\n```"), [OWL]),
        (R1, IN_JSON, [OWL]),
        (V31, deepseek("now<｜tool▁sep｜>", f"find<｜tool▁sep｜>{A}"), [NOW, OWL]),
        (SMALL, "[TOOL_CALLS]now[ARGS][TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]", [NOW, NOW]),
        (GEMMA, "<|tool_call>call:now<tool_call|>", [NOW]),
        (GLM_47, IN_GLM.replace("<arg_key>", "<arg_key>" * 2), [OWL]),
        (LLAMA, '<|python_tag|>now(); find(word="owl")\nnow()', [NOW, OWL, NOW]),
        (LLAMA, '<|python_tag|>find(word="owl")', [OWL]),
        (LLAMA, "<|python_tag|>find.call(word='owl', top=3,)", [OWL_3]),
        (LLAMA, '[find(word="owl"), now()]', [OWL, NOW]),
        (
            LLAMA,
            '<|python_tag|>find(word="""\\x41\n""", top=(None, True))',
            [("find", {"word": "A\n", "top": [None, True]})],
        ),
        (LLAMA, f'{{"type": "function", "name": "find", "parameters": {A}}}', [OWL]),
        (
            LLAMA,
            f'<|python_tag|>{{"name": "find", "parameters": {A}}}; {{"name": "now"}}',
            [OWL, NOW],
        ),
        (LLAMA, f"<function=find>{A}</function>", [OWL]),
        (GEMMA, '<|tool_call>call:find{word:<|"|>owl<|"|>,top:3}<tool_call|>', [OWL_3]),
        (
            GEMMA,
            '<|tool_call>call:find{a:{b:[<|"|>\\n"}<|"|>]}}<tool_call|>',
            [("find", {"a": {"b": ['\\n"}']}})],
        ),
        (GRANITE, f'<tool_call>[{{"name": "find", "arguments": {A}}}]', [OWL]),
        (QWEN, f'<tool_call>{{"arguments": {A}, "name": "find"}}</tool_call>', [OWL]),
        (QWEN, IN_JSON.replace(A, json.dumps(A)), [OWL]),
        (QWEN, IN_JSON.replace(A, "{'word': 'owl', top: 3,}"), [OWL_3]),
        (QWEN, IN_JSON.replace("}}", "}"), [OWL]),
        (QWEN, IN_JSON.replace("}}", "}}}"), [OWL]),
        (QWEN, IN_JSON.replace("owl", "a\n\\d\\u00e9"), [("find", {"word": "a\n\\dé"})]),
        (QWEN, IN_JSON.replace("owl", "</tool_call>"), [("find", {"word": "</tool_call>"})]),
        (QWEN, '<tool_call>{"name": "other"}', [("other", {})]),
        (UNTAGGED, f"{IN_JSON}\n{IN_JSON}\n", [OWL, OWL]),
    ],
)
def test_calls_leave_no_markup(family, text, calls):
    assert read(family, text) == ("", "", calls)


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        (HARMONY, f"{ANALYSIS}<|channel|>final<|message|>Hello.", ("Easy.", "Hello.", [])),
        (HARMONY, '<|channel|>final <|constrain|>json<|message|>{"a": 1}', ("", '{"a": 1}', [])),
        (HARMONY, f"{ANALYSIS}<|channel|>finalHello.", ("Easy.", "Hello.", [])),
        (
            HARMONY,
            f"{ANALYSIS}<|channel|>commentary<|message|>Searching.<|end|>"
            f"<|start|>assistant to=find<|message|>{A}",
            ("Easy.", "Searching.", [OWL]),
        ),
        (HARMONY, f"{ANALYSIS}{ANALYSIS}", ("Easy.\nEasy.", "", [])),
        (HARMONY, "<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "", [])),
        (GEMMA, "<|channel>thought\nEasy.<channel|>Hello.", ("Easy.", "Hello.", [])),
        (RECIPIENTS, f"all\n>>> 1 + 1>>>find\n{A}", ("", ">>> 1 + 1", [OWL])),
        (RECIPIENTS, "No header.", ("", "No header.", [])),
        (MINISTRAL, "[THINK]Easy.[/THINK]Hello.", ("Easy.", "Hello.", [])),
        (CODER, f"Searching. {F}</tool_call>", ("", "Searching.", [OWL])),
        (CODER, f"One.\n\n{IN_CODER}\nTwo.", ("", "One.\nTwo.", [OWL])),
        (QWEN, f"One. {IN_JSON}Two.", ("", "One. Two.", [OWL])),
        (QWEN, "\n<think>\n a\n\nb \n</think>\n\nc <think>", ("a\n\nb", "c <think>", [])),
        (QWEN, "<think></think>\n\n    return 1\n", ("", "    return 1\n", [])),
    ],
)
def test_reasoning_and_content_are_kept_apart(family, text, expected):
    assert read(family, text) == expected


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (CODER, "Write <function=find> and then <parameter=word>, inside <tool_call>."),
        (CODER, "It is <function=main>\n<parameter=x>\n1\n</parameter>\n</function>"),
        (CODER, "A call begins with <tool_call>"),
        (CODER, "A call begins with <function=find>"),
        (GLM_47, "Use <tool_call> and </tool_call>, or <tool_call>...</tool_call>."),
        (QWEN, " a <b> </think> c \n"),
        (QWEN, "a\n<tool_call>{oops}</tool_call> b"),
        (QWEN, '<tool_call>{"name": "find", "argu'),
        (QWEN, '<tool_call>{"name": "find", "word": "owl"}</tool_call>'),
        (QWEN, '<tool_call>{"name": "find", "arguments": {"top": NaN}}</tool_call>'),
        (UNTAGGED, "<thi"),
        (LLAMA, '{"name": "Ann"}'),
        (LLAMA, 'Try {"name": "now"}'),
        (LLAMA, "{ not JSON"),
        (LLAMA, "[find](https://example.org)"),
        (HARMONY, "to=be or not"),
    ],
)
def test_prose_stays_prose(family, text):
    assert read(family, text) == ("", text, [])


def test_without_tools_there_are_no_calls():
    assert read(QWEN, IN_JSON, tools={}) == ("", IN_JSON, [])


@pytest.mark.parametrize("code", ['find(word=open("f", "w"))', 'print("owl")', "find(**a)"])
def test_python_that_is_more_than_literals_is_text(code):
    assert read(LLAMA, f"<|python_tag|>{code}") == ("", code, [])


def test_a_call_that_breaks_after_it_was_told_keeps_the_rest_of_its_text():
    broken = '{"word": "owl" "top": 3}'
    _, content, calls = read(QWEN, f"{IN_JSON.replace(A, broken)}\n{IN_JSON}\nDone.")
    assert (content, calls) == ("Done.", [("find", broken + "}\n"), OWL])
    deep = f'{{"word": "owl", "top": {"[" * 300}'
    assert read(QWEN, IN_JSON.replace(A, deep))[2] == [("find", deep + "}\n")]


def test_json_passes_as_it_was_written():
    written = '{"top":1e999,\n "word":"\\u00e9\\/"}'
    (call,) = gather(events_of(QWEN, IN_JSON.replace(A, written)))[2]
    assert call.arguments == written


def test_the_models_own_id_is_kept():
    events = events_of(SMALL, f"[TOOL_CALLS]find[CALL_ID]a1b2c3d4e[ARGS]{A}")
    assert events[0] == CallStart(0, "a1b2c3d4e", "find")


def test_a_key_that_only_a_pattern_declares_is_typed_by_it():
    tools = {"find": {"patternProperties": {"^w": {"type": "string"}}}}
    assert read(GLM_47, IN_GLM.replace("owl", "42"), tools=tools)[2] == [("find", {"word": "42"})]


def test_an_id_that_the_model_repeats_is_replaced():
    first, second = gather(events_of(SMALL, f"[TOOL_CALLS]find[CALL_ID]a1b2c3d4e[ARGS]{A}" * 2))[2]
    assert first.id == "a1b2c3d4e" != second.id


STRING, NUMBER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


@pytest.mark.parametrize("family", [CODER, GLM_47])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "42", "42"),
        (STRING, "null", "null"),
        (STRING, ' "a"\n\n', ' "a"\n\n'),
        (STRING, "", ""),
        ({"anyOf": [STRING, NULL]}, "42", "42"),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"anyOf": [STRING, NULL]}, "nullable", "nullable"),
        ({"type": ["string", "integer"]}, "42", "42"),
        ({"oneOf": [STRING, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [STRING, {"type": "array"}]}, "[1] a", "[1] a"),
        ({"$ref": "#/$defs/a~1b"}, "42", "42"),
        ({"allOf": [{"$ref": "#/$defs/loop"}]}, "true", "true"),
        ({"$ref": "#word"}, "42", "42"),
        ({"$ref": "urn:word"}, "42", "42"),
        ({"pattern": "^4"}, "42", "42"),
        ({"minLength": 1}, "true", "true"),
        ({"type": "STRING"}, "42", "42"),
        ({"enum": ["42", "7"]}, "42", "42"),
        ({"const": "true"}, "true", "true"),
        ({"anyOf": [{"enum": ["auto"]}, NUMBER]}, "42", 42),
        ({"anyOf": [{"enum": ["auto"]}, NUMBER]}, "auto", "auto"),
        (NUMBER, " 42 ", 42),
        (NUMBER, "many", "many"),
        ({"type": "number"}, "Infinity", "Infinity"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [None]}", {"a": [None]}),
        ({"$ref": "#/nowhere"}, "42", 42),
        (True, "42 owls", "42 owls"),
    ],
)
def test_a_bare_value_is_typed_by_the_schema(family, schema, text, value):
    defs = {"a/b": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]}}
    defs["named"] = STRING | {"$anchor": "word", "$id": "urn:word"}
    tools = {"find": {"properties": {"word": schema}, "$defs": defs}}
    ((_, arguments),) = read(family, in_tags(family, text), tools=tools)[2]
    assert json.dumps(arguments) == json.dumps({"word": value})


@pytest.mark.parametrize("family", [CODER, GLM_47])
@pytest.mark.parametrize(
    "tag",
    ["</parameter>", "</arg_value>", "</function>", "</tool_call>", "<parameter=x>", "<think>"],
)
def test_a_bare_value_may_hold_tags(family, tag):
    value = f"a\n{tag}\nb"
    assert read(family, in_tags(family, value)) == ("", "", [("find", {"word": value})])


@pytest.mark.parametrize(("family", "call"), [(CODER, IN_CODER), (GLM_47, IN_GLM), (QWEN, IN_JSON)])
def test_a_call_in_a_thought_counts_if_nothing_follows(family, call):
    def thinking(text, **keywords):
        return read(family, f"Hm.\n{text}", stage="thinking", **keywords)

    for end in ("", "\n</think>\n\n"):
        assert thinking(call + end) == ("Hm.", "", [OWL])
        assert thinking(f"{call} No.\n{call}\n{call}{end}") == (f"Hm.\n{call} No.", "", [OWL, OWL])
    assert thinking(f"{call}\nNo.") == (f"Hm.\n{call}\nNo.", "", [])
    assert thinking(f"{call}</think>Yes.") == (f"Hm.\n{call}", "Yes.", [])
    assert thinking(f"{call}</think>{call}") == (f"Hm.\n{call}", "", [OWL])
    assert thinking(call, cut=True) == (f"Hm.\n{call}", "", [])
    half = call.partition("wl")[0]
    assert thinking(f"{half}</think>Yes.") == (f"Hm.\n{half}", "Yes.", [])


def test_a_marker_that_is_only_spelt_is_text():
    for family, mark, rest in (
        (SMALL, "[TOOL_CALLS]", f"find{A}"),
        (MINISTRAL, "[THINK]", "a"),
        (LLAMA, "<|python_tag|>", "now()"),
        (HARMONY, "<|channel|>analysis<|message|>", "a"),
    ):
        assert read(family, [Spelt(mark), rest]) == ("", mark + rest, [])
    quoted = ["<think>a", Spelt(" </think>"), " b</think>c"]
    assert read(QWEN, quoted) == ("a </think> b", "c", [])
    quoted = ["<|channel|>final<|message|>a", Spelt("<|end|>b")]
    assert read(HARMONY, quoted) == ("", "a<|end|>b", [])


def test_a_model_that_spells_out_all_its_tags_is_understood():
    assert read(QWEN, [Spelt(f"<think>a</think>b{IN_JSON}")]) == ("a", "b", [OWL])


def test_a_control_token_is_spelt_out_in_arguments_alone():
    text = f"a<|im_start|>{IN_JSON.replace('owl', '<|im_start|>')}"
    assert read(QWEN, text) == ("", "a", [("find", {"word": "<|im_start|>"})])


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.sign)
def test_a_call_cut_anywhere_leaves_no_markup_and_never_looks_whole(family):
    form = form_of(family.sign)
    tokenizer, tokens = cut_into_tokens(family, written(form, OWL_3), lambda: 4)
    for count in range(1, len(tokens) + 1):
        reader = ReplyReader(tokenizer, Outset(form=form, tools=TOOLS))
        events = [event for token in tokens[:count] for event in reader.push(token)]
        reasoning, content, calls = gather(events + reader.end(cut=True))
        assert reasoning == content == ""
        for call in calls:
            assert json.dumps(OWL_3[1]).startswith(call.arguments)
            assert call.finished == (call.arguments == json.dumps(OWL_3[1]))
    assert calls[0].finished


@pytest.mark.parametrize(
    ("family", "text"), [(UNTAGGED, "1 <"), (LLAMA, '{"name": "Ann'), (LLAMA, '{"id": "abcdef')]
)
def test_prose_that_is_cut_loses_nothing(family, text):
    assert read(family, text, cut=True) == ("", text, [])


def test_stop_strings():
    assert read(CODER, IN_CODER, stop=["wl"])[2] == [("find", '{"word": "o')]
    assert read(GLM_47, IN_GLM, stop=["</tool_call>"]) == ("", "", [OWL])
    assert read(QWEN, "<think>a</think>b", stop=["</think>"]) == ("a", "", [])
    text = f"{ANALYSIS}<|channel|>final<|message|>a|b"
    assert read(HARMONY, text, stop=["|", ".x"]) == ("Easy.", "a", [])
    assert read(QWEN, "<think>a</think>b", stop=["k>a!", ">bc"]) == ("a", "b", [])


def test_where_one_call_is_wanted_the_second_ends_the_reply():
    assert read(CODER, f"{IN_CODER}{IN_CODER}Done.", one_call=True) == ("", "", [OWL])


def test_a_prefill_goes_on_with_its_white_space():
    assert read(QWEN, " <think>", stage="answer", prefilled=True) == ("", " <think>", [])
    assert read(QWEN, " a</think>b", stage="thinking", prefilled=True) == (" a", "b", [])
    assert read(GLM_46, "\nb", stage="answer") == ("", "b", [])


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.sign)
def test_the_name_comes_first_and_then_the_arguments_as_they_are_drawn(family):
    form = form_of(family.sign)
    tokenizer, tokens = cut_into_tokens(
        family, written(form, ("find", {"word": "x" * 50})), lambda: 1
    )
    reader = ReplyReader(tokenizer, Outset(form=form, tools=TOOLS))
    told = [(tokenizer.piece(token), reader.push(token)) for token in tokens]
    start, *_, end = (event for _, events in told for event in events)
    assert (start.name, end) == ("find", CallEnd(0))
    drawn = [events for piece, events in told if piece == b"x"]
    assert drawn[1:] == [[Arguments(0, "x")]] * 49


def lines_run(family, text, size, **outset):
    """A measure of work that no clock spoils. The tape is a list, so no line hides a long scan."""
    tokenizer, tokens = cut_into_tokens(family, text, lambda: size)
    reader = ReplyReader(tokenizer, Outset(form=form_of(family.sign), tools=TOOLS, **outset))
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for token in tokens:
            reader.push(token)
        reader.end(cut=False)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("stage", ["open", "thinking"])
@pytest.mark.parametrize(
    ("family", "start", "repeated"),
    [
        (QWEN, '<tool_call>{"name": "find", "arguments": {"word": "', "</tool_call>"),
        (QWEN, '<tool_call>{"name": "find", "arguments": {"word": 1 ', "</tool_call>"),
        (QWEN, "", "<tool_call>"),
        (QWEN, "", '<tool_call>{"arguments": {"a": "'),
        (QWEN, "<tool_call>", " "),
        (QWEN, "", '<tool_call>{"name": "now"}</tool_call>'),
        (CODER, "<function=find><parameter=word>", "</tool_call>"),
        (CODER, "<function=find><parameter=word>", "</parameter> \n"),
        (CODER, "<function=find><parameter=top>", " \n"),
        (CODER, "<function=find>", '<parameter=top>["'),
        (GLM_47, "", "<tool_call>a"),
        (HARMONY, "", "<|channel|>a"),
        (HARMONY, "", "<|end|> "),
    ],
)
def test_work_grows_in_proportion_to_the_text(family, start, repeated, stage):
    few = max(12, 120 // len(repeated))
    counts = [lines_run(family, start + repeated * few * n, 4, stage=stage) for n in (1, 2, 3)]
    assert counts[2] - counts[1] <= 1.05 * (counts[1] - counts[0])


def test_a_turn_that_the_model_ends_inside_its_thought_has_that_for_its_answer():
    assert read(QWEN, "<think>\nIt snows.\n") == ("It snows.", "It snows.", [])
    assert read(UNTAGGED, "<think>cut off </thi", cut=True) == ("cut off </thi", "", [])
    assert read(QWEN, "<think>\nIt snows.</think>") == ("It snows.", "", [])
