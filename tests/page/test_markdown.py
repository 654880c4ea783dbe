"""How a reply is shown and copied."""

from urllib.parse import urlsplit

import pytest

from tests.page.tab import LAN_NAME, ONE_WIDTH, expect

pytestmark = pytest.mark.load

CODE = 'def f(x):\n\n    return "<b>é</b>"'
REPLY = """## Steps

1. Write **this** in `main.py`:
   ```python
   def f(x):

       return "<b>é</b>"
   ```
2. Run it
   - once
     ~~~unknown
     <i>plain</i>
     ~~~

| Name | Size |
|---|--:|
| a<br>b | 1 |

> See [the docs](https://example.test/a?b=1&c=2), not main.py."""

TABLE_TAGS = {"table", "tbody", "td", "th", "thead", "tr"}
LINK_ATTRIBUTES = {"href", "rel", "target", "title"}
HOSTILE_TEXT = [
    "<script>window.hacked = 1</script>",
    '<img src=x onerror="window.hacked = 1">',
    '<svg onload="window.hacked = 1"><use href="https://example.test/a"/></svg>',
    '<iframe srcdoc="<script>parent.hacked = 1</script>"></iframe>',
    "<style>body { display: none }</style>",
    '<link rel="prefetch" href="//example.test/a"><base href="//example.test">',
    '<meta http-equiv="refresh" content="0; url=//example.test">',
    '<form id="composer"><input name="stop" autofocus onfocus="window.hacked = 1"></form>',
    "<math><mtext><table><mglyph><style><!--</style><img title='--><img src=x onerror=hacked=1>'>",
    '<br onclick="window.hacked = 1">',
    "[a](javascript:hacked=1)",
    "[a](JaVaScRiPt:hacked=1)",
    "<javascript:hacked=1>",
    "[a](data:text/html,hacked)",
    "![a](data:image/png;base64,AAAA)",
    "[a](file:///etc/hostname)",
    "![a](/metrics)",
    "![a](//example.test/a.png)",
]
HOSTILE_MARKDOWN = [
    "![secret](https://example.test/a.png?chat=secret)",
    "![b][r]\n\n[r]: https://example.test/b.png",
    '![<img src=x onerror="hacked=1">](https://example.test/c.png)',
    '[a](https://example.test/"onmouseover="hacked=1 \'x" onclick="hacked=1\')',
    "[a](&#106;avascript:hacked=1)",
    '```"><img/src=x/onerror=hacked=1>\n</code></pre><script>hacked=1</script>\n```',
    "```html\n</span><script>hacked=1</script>\n```",
    "```constructor\nx\n```\n```__proto__\nx\n```",
    "| <img src=x onerror=hacked=1> |\n|-|\n| <script>hacked=1</script> |",
]


def test_lists_tables_and_highlighted_code_also_inside_lists(tab):
    tab.ask("How?", REPLY)
    assert tab(".answer h2").inner_text() == "Steps"
    assert tab(".answer ol").count() == 1 and tab(".answer ol > li").count() == 2
    assert tab(".answer li pre").all_text_contents() == [CODE + "\n", "<i>plain</i>\n"]
    assert tab(".code-bar span").all_inner_texts() == ["python", "unknown"]
    assert tab(".hljs-keyword").all_inner_texts() == ["def", "return"]
    colour = "(e) => getComputedStyle(e).color"
    assert tab(".hljs-string").evaluate(colour) != tab("pre").first.evaluate(colour)
    assert tab(".answer td").all_inner_texts() == ["a\nb", "1"]
    expect(tab(".answer td").last).to_have_css("text-align", "right")
    expect(tab(".answer a")).to_have_attribute("href", "https://example.test/a?b=1&c=2")
    expect(tab(".answer a")).to_have_attribute("rel", "noopener noreferrer")
    assert "```" not in tab(".answer").inner_text()

    # Models often indent a fence by less than the item's text. The numbers must go on.
    answer = tab.show("1. One\n  ```sh\n  ls\n  ```\n2. Two")
    assert answer.locator("pre").text_content() == "ls\n"
    expect(answer.locator("ol").last).to_have_attribute("start", "2")


def test_hostile_markdown_stays_text_and_fetches_nothing(tab):
    asked, text = [], "\n\n".join(HOSTILE_TEXT)
    tab.page.on("request", lambda request: asked.append(urlsplit(request.url).path))
    tab.ask(HOSTILE_TEXT[1], f"<think>{HOSTILE_TEXT[2]}</think>Fine")
    tab("summary").click()
    expect(tab(".thought .markdown")).to_have_text(HOSTILE_TEXT[2])
    assert tab(".question").text_content() == tab("#chats a").text_content() == HOSTILE_TEXT[1]

    assert tab.show(text).locator("p").all_inner_texts() == HOSTILE_TEXT
    answer = tab.show("\n\n".join(HOSTILE_MARKDOWN))
    assert answer.locator("a").first.inner_text() == "Image: secret"
    elements = tab(".markdown *")
    tags = set(elements.evaluate_all("(all) => all.map((e) => e.localName)"))
    assert tags <= {"a", "button", "code", "div", "p", "pre", "span"} | TABLE_TAGS
    names = set(elements.evaluate_all("(all) => all.flatMap((e) => e.getAttributeNames())"))
    assert names <= {"aria-label", "class", "dir", "tabindex", "type"} | LINK_ATTRIBUTES
    links = tab(".markdown a").evaluate_all("(all) => all.map((e) => e.protocol)")
    assert set(links) == {"https:"}
    tab.frames()
    assert tab.page.evaluate("window.hacked") is None
    assert set(asked) <= {"/status", "/v1/models", "/v1/chat/completions", "/page/icon.svg"}


def test_nothing_in_a_reply_widens_the_page(tab):
    wide = "W" * 300
    table = "| head " * 40 + "|\n" + "|-" * 40 + "|"
    tab.begin_dictation(wide)
    tab.dictate(f"{wide}\n\n`{wide}`\n\n```\n{wide}\n```\n\n{table}\n\nhttps://example.test/{wide}")
    tab.end_dictation()
    assert not tab.is_too_wide()
    assert tab(".table, pre").evaluate_all("(all) => all.map((e) => e.scrollWidth > 1280)") == [
        1,
        1,
    ]


@ONE_WIDTH
def test_a_text_looks_the_same_however_it_was_cut_into_chunks(tab):
    more = "\n\n1. a\n\n2. b\n\n   c\n\nTitle\n===\r\n\r\n[late]\n\n    code\n\n---\n\n- x\n\n- y"
    compare = """async (texts) => {
      const { Markdown } = await import("./page/markdown.js");
      return texts.flatMap((text) => [1, 7].map((step) => {
        const whole = new Markdown(), grown = new Markdown();
        whole.show(text, true);
        for (let end = 0; end < text.length; end += step) grown.show(text.slice(0, end), false);
        grown.show(text, true);
        return [grown.element.innerHTML, whole.element.innerHTML];
      }));
    }"""
    pairs = tab.page.evaluate(compare, [REPLY + more, more + "\n\n[late]: https://example.test/x"])
    assert [grown for grown, _ in pairs] == [whole for _, whole in pairs]
    assert ">late</a>" in pairs[-1][0]


@ONE_WIDTH
def test_a_long_reply_is_not_drawn_again_as_it_grows(tab):
    section = "## Part\n\nSome *text*.\n\n```js\nlet x = 1;\n```\n\n"
    tab.begin_dictation()
    tab.dictate(section * 200)
    expect(tab(".answer > div")).to_have_count(600)
    watch = """(answer) => {
      getSelection().selectAllChildren(answer.firstChild);
      window.drawn = 0;
      const count = (records) => records.forEach((record) => (drawn += record.addedNodes.length));
      new MutationObserver(count).observe(answer, { childList: true, subtree: true });
    }"""
    tab(".answer").evaluate(watch)
    tab.page.evaluate("() => { for (let n = 0; n < 2000; n++) say('word '); say('End') }")
    expect(tab(".answer p").last).to_contain_text("End")
    tab.end_dictation()
    assert tab.page.evaluate("drawn") <= 3
    assert tab.page.evaluate("String(getSelection())").strip() == "Part"


def test_reasoning_is_folded_and_goes_back_with_the_history(tab):
    tab.ask("Why?", "<think>Let me *see*.</think>Because.")
    assert tab(".assistant").inner_text().startswith("Reasoning\n")
    assert "Let me" not in tab(".assistant").inner_text()
    tab("summary").click()
    expect(tab(".thought em")).to_be_visible()
    tab.ask("So?", "So.")
    expect(tab("summary").last).to_be_hidden()
    reply = {"role": "assistant", "content": "Because.", "reasoning_content": "Let me *see*."}
    assert tab.sent[-1]["messages"][1] == reply


@pytest.mark.parametrize("host", ["127.0.0.1", LAN_NAME])
def test_copy_gives_the_source_of_a_reply_or_of_its_code(visit, live, host):
    tab = visit(f"http://{host}:{live.port}").ready()
    assert tab.page.evaluate("'clipboard' in navigator") == (host != LAN_NAME)
    tab.ask("How?", REPLY)
    for name, text in [("reply", REPLY), ("code", CODE), ("message", "How?")]:
        button = tab.page.get_by_role("button", name=f"Copy the {name}").first
        button.click()
        expect(button).to_have_text("Copied")
        expect(button).to_be_focused()
        assert tab.pasted() == text
