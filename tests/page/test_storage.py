"""Chats across reloads and tabs, and when the browser will not keep them."""

import pytest

from tests.page.tab import ONE_WIDTH, expect

pytestmark = pytest.mark.load

FILL = """() => {
  for (let size = 1 << 22, n = 0; size; )
    try { localStorage.setItem(n++, "x".repeat(size)) } catch { size >>= 1 }
}"""
DENY = """for (const name of ["localStorage", "sessionStorage"])
  Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError") } })"""


def downloaded(tab, button):
    with tab.page.expect_download() as download:
        tab.button(button).click()
    return download.value.path().read_text()


def test_chats_and_drafts_outlive_a_reload_and_can_be_renamed_saved_and_deleted(tab):
    tab.ask("Tea?", "<think>Hm</think>**Green** 🍵")
    tab("#message").fill("A draft")
    tab("#new-chat").click()
    expect(tab("#message")).to_have_value("")
    tab.ask("Coffee?", "Black")
    assert tab.said() == ["Coffee?"]
    tab.reload()
    expect(tab("#chats a")).to_have_text(["Coffee?", "Tea?"])
    expect(tab(".answer")).to_have_text("Black")
    tab.open_chat("Tea?")
    expect(tab(".answer strong")).to_have_text("Green")
    expect(tab("summary")).to_be_visible()
    expect(tab("#message")).to_have_value("A draft")
    tab.page.go_back()
    expect(tab(".answer")).to_have_text("Black")

    tab.open_options("Tea?")
    tab("#chat-name").fill("Drinks")
    tab.button("Rename").click()
    tab.delete_chat("Coffee?")
    expect(tab("#welcome")).to_be_visible()
    tab.reload()
    expect(tab("#chats a")).to_have_text(["Drinks"])
    assert "Black" not in tab.page.evaluate("JSON.stringify(localStorage)")
    tab.open_options("Drinks")
    assert (
        downloaded(tab, "Download") == "# Drinks\n\n## You\n\nTea?\n\n## tiny\n\n**Green** 🍵\n\n"
    )


def test_a_reply_goes_on_behind_another_chat_and_a_reload_keeps_what_has_come(tab):
    tab.begin_dictation("Long")
    tab.dictate("One")
    tab("#new-chat").click()
    tab.dictate(", two")
    tab.frames()
    assert tab(".turn").count() == 0 and tab("#stop").is_hidden()
    tab.open_chat("Long")
    tab.dictate(", three")
    expect(tab(".answer")).to_have_text("One, two, three")
    tab.reload()
    expect(tab(".answer")).to_have_text("One, two, three")
    expect(tab(".ending")).to_contain_text("unfinished")
    expect(tab.button("Continue")).to_be_visible()


@ONE_WIDTH
def test_two_tabs_share_chats_and_settings_and_overwrite_nothing(tab, visit):
    tab.ask("Shared", "Yes")
    other = visit(tab.page.url).ready()
    other.set(temperature="0.3")
    expect(tab("#temperature")).to_have_value("0.3")

    tab.begin_dictation("From the first")
    tab.dictate("Slow")
    expect(other(".question")).to_have_text(["Shared", "From the first"])
    other.ask("From the second", "Quick")
    tab.dictate(" and whole")
    tab.end_dictation()
    other.reload()
    expect(other(".answer")).to_have_text(["Yes", "Slow and whole", "Quick"])
    expect(tab(".answer")).to_have_text(["Yes", "Slow and whole", "Quick"])

    other.delete_chat("Shared")
    expect(tab(".turn, #chats a")).to_have_count(0)


def test_a_full_storage_is_told_and_the_chat_is_saved_once_there_is_room(tab):
    tab.ask("Old", "x" * 600)
    tab("#new-chat").click()
    tab.page.evaluate(FILL)
    tab.ask("New", "Precious")
    expect(tab(".alert")).to_contain_text("storage is full")
    assert "Precious" in downloaded(tab, "Download the chats")
    with tab.page.expect_event("dialog") as leaving:
        tab.page.evaluate("() => { setTimeout(() => location.reload()) }")
    leaving.value.dismiss()

    tab.delete_chat("Old")
    expect(tab(".alert")).to_have_count(0)
    tab.reload()
    expect(tab(".answer")).to_have_text("Precious")


@ONE_WIDTH
def test_with_no_storage_the_page_works_and_says_what_will_be_lost(visit):
    tab = visit(before=DENY).ready()
    tab.ask("One", "First")
    expect(tab(".alert")).to_contain_text("does not let the page store anything")
    tab("#new-chat").click()
    tab.open_chat("One")
    tab.ask("Two", "Second")
    assert tab.said() == ["One", "First", "Two"]


@ONE_WIDTH
def test_what_is_damaged_or_of_another_version_is_left_alone(tab):
    foreign = {
        "ntransformer:1:turn:cut": '{"id": "cu',
        "ntransformer:1:turn:odd": '{"id": "odd", "question": 5}',
        "ntransformer:1:chat:odd": "[",
        "ntransformer:1:setting:temperature": '"9"',
        "ntransformer:1:setting:effort": "{}",
        "ntransformer:2:turn:new": "{}",
    }
    tab.ask("Sound", "Yes")
    tab.page.evaluate("(values) => { Object.assign(localStorage, values) }", foreign)
    tab.reload()
    expect(tab(".alert")).to_contain_text("damaged and cannot be shown: 2")
    tab.ask("Still?", "Yes")
    assert tab.said() == ["Sound", "Yes", "Still?"] and "temperature" not in tab.sent[-1]
    assert tab.page.evaluate("({ ...localStorage })").items() >= foreign.items()
