"""Sending, stopping, editing and retrying, and the view meanwhile."""

import re

import pytest

from tests.page.tab import expect
from tests.server.live import until

pytestmark = pytest.mark.load

LINES = "A line.\n\n" * 40


def test_a_double_click_on_send_sends_once_and_stop_ends_the_work(tab, live):
    with live.held():
        tab("#message").fill("A message\n" * 6)
        tab("#send").dblclick(delay=30)
        expect(tab("#live")).to_contain_text("1 waiting")
        tab.send("Too early")
        assert len(tab.sent) == 1 and tab("#message").input_value() == "Too early"
        expect(tab(".ending")).to_have_text("Reading the prompt…")
        tab("#stop").dblclick()
        expect(tab(".ending")).to_have_text("Stopped.")
        until(lambda: not live.service.dispatcher.unfinished)
    assert len(tab.sent) == 1


def test_edit_and_retry_make_versions_and_lose_none(tab):
    tab.ask("One", "First")
    tab.ask("Two", "Second")
    tab.live.say("Second again")
    tab.button("Retry").click()
    tab.ended()
    assert tab.said() == ["One", "First", "Two"]
    expect(tab(".answer")).to_have_text(["First", "Second again"])

    tab.page.get_by_role("button", name="Edit").first.click()
    tab(".editor textarea").fill("Never mind")
    tab.button("Cancel").click()
    tab.page.get_by_role("button", name="Edit").first.click()
    expect(tab(".editor textarea")).to_have_value("One")
    tab(".editor textarea").fill("Uno")
    tab.live.say("Primero")
    tab.button("Save and send").click()
    tab.ended()
    assert tab.said() == ["Uno"]
    expect(tab(".question, .answer")).to_have_text(["Uno", "Primero"])

    tab.button("Previous version").click()
    expect(tab(".answer")).to_have_text(["First", "Second again"])
    tab.button("Previous version").click()
    tab.reload()
    expect(tab(".answer")).to_have_text(["First", "Second"])
    expect(tab(".versions span")).to_have_text(["1 / 2", "1 / 2"])
    tab.ask("Three", "Third")
    assert tab.said() == ["One", "First", "Two", "Second", "Three"]


def test_the_view_follows_a_reply_until_the_user_scrolls_up(tab):
    def grow(text):
        before = tab(".answer").inner_text()
        tab.dictate(text)
        expect(tab(".answer")).not_to_have_text(before)

    tab.begin_dictation("A long question\n" * 80)
    for text in (LINES, "```\n" + LINES, "```\n\n| a |\n", "|-|\n" + "| b |\n" * 30):
        grow(text)
        assert tab.gap() <= 1
    tab("#message").fill("A draft that makes the box grow\n" * 5)
    assert tab.gap() <= 1

    tab("#log").hover()
    tab.page.mouse.wheel(0, -30)
    expect(tab("#latest")).to_be_visible()
    grow("\n" + LINES)
    assert tab.gap() > 1000
    tab("#latest").click()
    grow(LINES)
    assert tab.gap() <= 1

    tab("#log").evaluate("(e) => e.scrollTo(0, 0)")
    grow(LINES)
    assert tab("#log").evaluate("(e) => e.scrollTop") == 0
    tab("#log").evaluate("(e) => e.scrollTo(0, e.scrollHeight)")
    expect(tab("#latest")).to_be_hidden()
    grow(LINES)
    tab.end_dictation()
    expect(tab.button("Retry")).to_be_in_viewport(ratio=1)
    tab.reload()
    assert tab.gap() <= 1


def test_settings_are_sent_and_kept_and_a_wrong_one_is_neither(tab):
    tab.ask("Hi", "Hello")
    assert tab.sent[-1].keys() == {"model", "messages", "stream", "stream_options"}
    tab.set(system="Be brief.", temperature="0", top_p="0.5", max_tokens="90", effort="none")
    wrong = {"temperature": ["-1", "1e", "8"], "max-tokens": ["0", "1.5"], "top-p": ["2"]}
    for name, values in wrong.items():
        for value in values:
            tab.open_drawer("panel")
            tab(f"#{name}").select_text()
            tab.page.keyboard.insert_text(value)
            expect(tab(f"#{name}-rule")).to_be_visible()
        tab.close_drawers()
        tab.send("Again")
        expect(tab(f"#{name}")).to_be_focused()
        expect(tab(f"#{name}-rule")).to_be_in_viewport()
        assert len(tab.sent) == 1 and tab("#message").input_value() == "Again"
        tab.reload()
    tab.ask("Again", "Hello")
    wanted = {"temperature": 0, "top_p": 0.5, "max_tokens": 90, "reasoning_effort": "none"}
    assert tab.sent[-1].items() >= wanted.items()
    assert tab.said() == ["Be brief.", "Hi", "Hello", "Again"]


def test_the_keyboard_reaches_everything(tab, live):
    keys = tab.page.keyboard

    def reach(locator):
        for _ in range(40):
            if locator.evaluate("(e) => e === document.activeElement"):
                return
            keys.press("Shift+Tab")
        pytest.fail(f"{locator} was never focused")

    expect(tab("#message")).to_be_focused()
    with live.held():
        for key in ("a", "Shift+Enter", "b"):
            keys.press(key)
        tab("#message").dispatch_event("keydown", {"key": "Enter", "isComposing": True})
        assert tab(".turn").count() == 0
        keys.press("Enter")
        until(lambda: tab.frames() or live.service.dispatcher.unfinished)
        keys.press("Escape")
        expect(tab(".ending")).to_have_text("Stopped.")
        until(lambda: not live.service.dispatcher.unfinished)
    assert tab.said() == ["a\nb"]

    reach(tab.button("Edit"))
    keys.press("Enter")
    keys.press("Escape")
    expect(tab.button("Edit")).to_be_focused()
    for drawer, inside in [("panel", "#theme"), ("sidebar", "#chats button")]:
        if tab(f"#{drawer}").is_hidden():
            reach(tab(f"header [popovertarget={drawer}]"))
            keys.press("Enter")
        reach(tab(inside))
        tab.close_drawers()
    assert not re.search(
        r"- (button|textbox|combobox|spinbutton):?$", tab("body").aria_snapshot(), re.M
    )


@pytest.mark.parametrize("visit", ["phone"], indirect=True)
def test_a_tap_beside_a_drawer_only_closes_it_and_a_wide_window_has_columns(tab):
    tab("#message").fill("Not yet")
    send = tab("#send").bounding_box()
    tab.open_drawer("sidebar")
    tab.frames()
    tab.page.touchscreen.tap(send["x"] + send["width"] - 5, send["y"] + 10)
    expect(tab("#sidebar")).to_be_hidden()
    assert tab(".turn").count() == 0

    tab.open_drawer("panel")
    tab.page.set_viewport_size({"width": 1280, "height": 800})
    expect(tab("#sidebar")).to_be_visible()
    tab("#send").click()
    expect(tab(".question")).to_have_text("Not yet")
    expect(tab("#panel")).to_be_in_viewport(ratio=1)


def test_the_theme_is_the_systems_unless_one_is_chosen(tab):
    light, dark = "rgb(255, 255, 255)", "rgb(22, 24, 29)"
    expect(tab("body")).to_have_css("background-color", light)
    tab.page.emulate_media(color_scheme="dark")
    expect(tab("body")).to_have_css("background-color", dark)
    tab.set(theme="light")
    tab.reload()
    expect(tab("body")).to_have_css("background-color", light)
    assert not tab.is_too_wide()
