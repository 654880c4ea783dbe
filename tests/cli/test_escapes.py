"""A model's or a file's control characters are spelt out on a terminal, and exact in a pipe."""

import json
import logging
import os
import pty
from contextlib import suppress

import click
import pytest

from ntransformer.cli import console
from tests.support.tiny import write_tiny

HOSTILE = "a\x1b[2J\x1b]0;title\x07\x9b2J\r\x08b"
SPELT = r"a\x1b[2J\x1b]0;title\x07\x9b2J\r\x08b"
SAYING_IT = "--grammar", f"root ::= {json.dumps(HOSTILE).replace(chr(92) + 'b', chr(92) + 'x08')}"


def on_terminal(cli, *arguments):
    screen, terminal = pty.openpty()
    with cli.start(*arguments, env={"TERM": "xterm"}, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        process.stdin.close()
        shown = b""
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    text = shown.decode()
    assert not any(each in text for each in ("\x1b[2J", "\x1b]", "\x07", "\x9b", "\x08"))
    return text


def test_a_reply_and_the_echo_of_its_prompt(cli, on_cpu):
    assert on_terminal(cli, *on_cpu, "-p", HOSTILE, *SAYING_IT).count(SPELT) == 2
    assert cli(*on_cpu, "-p", "Hi", *SAYING_IT)[0] == f"{HOSTILE}\n"


@pytest.mark.slow
def test_json_is_exact_even_on_a_terminal(cli, on_cpu):
    shown = on_terminal(cli, *on_cpu, "-p", "Hi", *SAYING_IT, "--json", "-q")
    assert json.loads(shown)["text"] == HOSTILE


def test_a_templates_refusal(cli, on_cpu):
    template = "{{ raise_exception('a\x1b[2Jb') }}"
    assert r"a\x1b[2Jb" in on_terminal(cli, *on_cpu, "--chat", "--chat-template", template)


@pytest.mark.slow
def test_a_files_name_in_a_report_that_has_colours(cli, tmp_path):
    path = write_tiny(tmp_path / "a\x1b[2J\x1b[8mb.gguf")
    shown = on_terminal(cli, "plan", "-m", path, "--device", "cpu")
    assert r"a\x1b[2J\x1b[8mb" in shown and "\x1b[30m" in shown


@pytest.mark.parametrize("terminal", [True, False])
def test_each_way_out(terminal, capsys, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: terminal)
    monkeypatch.delenv("NO_COLOR", raising=False)
    expected = SPELT if terminal else HOSTILE
    console.write(f"{HOSTILE}\tä\r\n")
    console.tell(HOSTILE)
    assert capsys.readouterr() == (f"{expected}\tä\r\n", f"{expected}\n")
    green = click.style("V", fg="green")
    console.write_styled(green + HOSTILE)
    assert capsys.readouterr().out == (green if terminal else "V") + expected

    factory = logging.getLogRecordFactory()
    monkeypatch.setattr("sys.stdin", None)
    try:
        console.prepare_streams()
        record = logging.getLogger("any").makeRecord("any", 30, "", 0, "%s", (HOSTILE,), None)
    finally:
        logging.setLogRecordFactory(factory)
    assert logging.Formatter().format(record) == expected
