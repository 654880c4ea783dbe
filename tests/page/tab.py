"""A browser tab on the chat page, driven as a user would."""

import pytest

ONE_WIDTH = pytest.mark.parametrize("visit", ["desktop"], indirect=True)
"""For a test of what no width can change."""

LAN_NAME = "box.test"
"""The browser finds this name on loopback, and trusts it no more than any host on plain HTTP."""

# Takes the place of the server's stream, for tests that dictate each chunk and when it comes.
_DICTATION = """() => {
  const real = fetch;
  window.fetch = async (url, options) => !url.endsWith("completions") ? real(url, options) :
    new Response(new ReadableStream({ start: (stream) => (window.stream = stream) }));
  window.emit = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
  window.say = (content) => emit(JSON.stringify({ choices: [{ delta: { content } }] }));
}"""
_FRAMES = "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def expect(locator):
    """Playwright is imported late, since the default tests are collected without it."""
    from playwright.sync_api import expect

    return expect(locator)


class Tab:
    def __init__(self, page, live):
        self.page, self.live = page, live
        self.sent = []
        """The body of each request for a reply."""
        page.on("request", lambda r: r.method == "POST" and self.sent.append(r.post_data_json))

    def __call__(self, selector):
        return self.page.locator(selector)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def said(self):
        """The texts of the last request's messages."""
        return [message["content"] for message in self.sent[-1]["messages"]]

    def ready(self):
        expect(self("#model")).to_be_enabled()
        return self

    def reload(self):
        self.page.reload()
        self.ready()

    def send(self, question):
        self("#message").fill(question)
        self("#message").press("Enter")

    def ended(self):
        expect(self("#stop")).to_be_hidden()

    def ask(self, question, reply):
        self.live.say(reply)
        self.send(question)
        self.ended()

    def begin_dictation(self, question="Go on"):
        self.page.evaluate(_DICTATION)
        self.send(question)
        expect(self("#stop")).to_be_visible()

    def dictate(self, text):
        self.page.evaluate("(text) => say(text)", text)

    def end_dictation(self):
        self.page.evaluate("() => emit('[DONE]')")
        self.ended()

    def show(self, reply):
        """The element of an answer that came in one chunk."""
        self.begin_dictation()
        self.dictate(reply)
        self.end_dictation()
        return self(".answer").last

    def frames(self):
        self.page.evaluate(_FRAMES)

    def open_drawer(self, name):
        if self(f"#{name}").is_hidden():
            self(f"header [popovertarget={name}]").click()

    def close_drawers(self):
        if self(":popover-open").count():
            self.page.keyboard.press("Escape")

    def set(self, **settings):
        self.open_drawer("panel")
        for name, value in settings.items():
            field = self(f"#{name.replace('_', '-')}")
            (field.select_option if name in ("effort", "theme") else field.fill)(value)
        self.close_drawers()

    def open_chat(self, title):
        self.open_drawer("sidebar")
        self.page.get_by_role("link", name=title, exact=True).click()
        expect(self("#chats [aria-current]")).to_have_text(title)

    def open_options(self, title):
        self.open_drawer("sidebar")
        self.button(f"Options of {title}").click()

    def delete_chat(self, title):
        self.open_options(title)
        self.button("Delete").click()
        self.close_drawers()

    def pasted(self):
        self("#message").fill("")
        self("#message").press("Control+V")
        return self("#message").input_value()

    def gap(self):
        """Pixels of the conversation that lie below the view."""
        self.frames()
        return self("#log").evaluate("(e) => e.scrollHeight - e.clientHeight - e.scrollTop")

    def is_too_wide(self):
        boxes = self("html, body, main, header, footer, #log")
        return boxes.evaluate_all("(all) => all.some((e) => e.scrollWidth > e.clientWidth)")
