"""A chat that fills the context, which holds 1,024 tokens of a byte each."""

import pytest

from tests.page.tab import expect

pytestmark = pytest.mark.load


def test_the_gauge_fills_and_then_the_oldest_turns_are_dropped_with_a_word(tab):
    expect(tab("#context")).to_have_text("0 of 1,024 tokens")
    tab.ask("#" * 400, "One")
    body = {"messages": tab.sent[-1]["messages"], "max_tokens": 1}
    used = tab.page.request.post(f"{tab.live.url}/v1/chat/completions", data=body).json()["usage"]
    written = int(tab(".facts").inner_text().split(" · ")[1].split()[0])
    expect(tab("#context")).to_have_text(f"{used['prompt_tokens'] + written} of 1,024 tokens")
    assert 0.4 < tab("#context-meter").evaluate("(e) => e.value") < 0.45

    tab.ask("Two?", "Two")
    tab.ask("%" * 600, "Three")
    expect(tab(".notice:visible")).to_contain_text("dropped its oldest 2 messages")
    assert tab.said() == ["Two?", "Two", "%" * 600] and tab(".turn").count() == 3

    # The cut stays where it is, so the server can reuse its KV.
    tab.reload()
    sent = len(tab.sent)
    tab.ask("&" * 150, "Four")
    assert len(tab.sent) == sent + 1 and tab.said()[0] == "Two?"
    expect(tab(".notice:visible")).to_have_count(1)

    # The next would fit, but leave its reply little room.
    tab.ask("Five?", "Five")
    assert tab.said() == ["&" * 150, "Four", "Five?"]
    expect(tab(".notice:visible").last).to_contain_text("dropped its oldest 6 messages")


@pytest.mark.parametrize(("lines", "cause"), [(400, "context holds 1024"), (20_000, "--max-body")])
def test_too_long_a_message_comes_back_with_its_error_in_view(tab, lines, cause):
    text = "#%&# " * lines
    tab.ask("Hi", "Hello")
    tab.send(text)
    expect(tab(".alert")).to_contain_text("too long")
    expect(tab(".alert")).to_contain_text(cause)
    expect(tab(".alert")).to_be_in_viewport(ratio=1)
    assert tab("#message").input_value() == text

    tab.ask("Short", "Good")
    assert tab.said() == ["Hi", "Hello", "Short"] and tab(".alert").count() == 0
    tab.button("Edit").click()
    tab(".editor textarea").fill(text)
    tab.button("Save and send").click()
    expect(tab(".ending").last).to_contain_text(cause)
    expect(tab(".ending").last).to_be_in_viewport(ratio=1)


def test_a_reply_that_is_cut_says_why_and_can_go_on(tab):
    tab.ask("#" * 600, "One")
    tab.ask("Two?", "x" * 600)
    ending = tab(".ending").last
    expect(ending).to_contain_text("cut because the context of 1,024 tokens is full")
    expect(ending).to_be_in_viewport(ratio=1)
    expect(tab("#context")).to_have_text("1,024 of 1,024 tokens")
    start = tab(".answer").last.inner_text()
    tab.live.say(" and the rest")
    tab.button("Continue").click()
    tab.ended()
    assert tab.said() == ["Two?", start]
    expect(tab(".answer").last).to_have_text(f"{start} and the rest")
    expect(ending).to_be_hidden()

    tab("#new-chat").click()
    tab.ask("#" * 990, "<think>" + "x" * 100)
    expect(ending).to_contain_text("--ctx-size")
    expect(tab.button("Continue")).to_have_count(0)

    tab("#new-chat").click()
    tab.set(max_tokens="5")
    tab.ask("Hi", "Hello there")
    expect(ending).to_have_text("The reply was cut at the limit of 5 tokens.")
