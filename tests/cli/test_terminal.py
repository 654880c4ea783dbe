"""A chat on a pseudo-terminal, completion in a real bash, and the help."""

import fcntl
import json
import os
import pty
import re
import select
import shlex
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from ntransformer.cli.main import run

LEFT, UP, HOME, BACKSPACE, ALT_ENTER = "\x1b[D", "\x1b[A", "\x01", "\x7f", "\x1b\r"
CTRL_C, CTRL_D, CTRL_W = "\x03", "\x04", "\x17"

# A turn that ends with a question mark is refused, and the error shows the whole chat.
TEMPLATE = (
    "{% set texts = messages | map(attribute='content') | list %}"
    "{{ raise_exception(texts | tojson(ensure_ascii=true)) if texts[-1].endswith('?') else texts }}"
)


class Terminal:
    def __init__(self, keyboard, process, prompt):
        self._keyboard, self._prompt, self._unread = keyboard, prompt, b""
        self.process = process

    def wait_for(self, pattern):
        while not (found := re.search(pattern, self._unread)):
            assert select.select([self._keyboard], [], [], 30)[0], self._unread
            self._unread += os.read(self._keyboard, 4096)
        self._unread = self._unread[found.end() :]
        return found

    def press(self, keys):
        os.write(self._keyboard, keys.encode())

    def type(self, keys):
        self.wait_for(self._prompt)
        # Python misses a signal that comes in the instant between the prompt and the read.
        status = Path(f"/proc/{self.process.pid}/status")
        while not re.search(r"State:\s+[SZ]", status.read_text()):
            time.sleep(0.001)
        self.press(keys)

    def chat_after(self, keys):
        self.type(keys + "\r")
        return json.loads(self.wait_for(rb"refuses these messages: (.*)\r\n")[1])


@pytest.fixture(scope="module")
def open_chat(cli, on_cpu):
    @contextmanager
    def open_chat(*arguments, term="xterm"):
        keyboard, terminal = pty.openpty()
        process = cli.start(
            *(*on_cpu, "--chat-template", TEMPLATE, "--system", "S", "-t", 0, *arguments),
            env={"TERM": term},
            stdin=terminal,
            stderr=terminal,
            # Only a controlling terminal turns Ctrl-C into a signal.
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        with process:
            try:
                # The editor is ready once it has asked the terminal to mark pastes.
                yield Terminal(keyboard, process, b"> " if term == "dumb" else rb"\x1b\[\?2004h")
            finally:
                process.kill()
                os.close(keyboard)
                os.close(terminal)

    return open_chat


def test_editing_history_and_pastes(open_chat):
    with open_chat() as chat:
        keys = f"wrld?{LEFT * 4}ö{HOME}no {CTRL_W}Hellx{BACKSPACE}o "
        assert chat.chat_after(keys) == ["S", "Hello wörld?"]
        assert chat.chat_after(f"{UP}{LEFT}!") == ["S", "Hello wörld!?"]
        assert chat.chat_after(f"One{ALT_ENTER}two?") == ["S", "One\ntwo?"]
        assert chat.chat_after(f"Discarded{CTRL_C}Kept?") == ["S", "Kept?"]
        pasted = "def f():\r\n\treturn 1\r\rquit\r" + "x" * 5000
        text = "def f():\n\treturn 1\n\nquit\n" + "x" * 5000
        assert chat.chat_after(f"\x1b[200~{pasted}\x1b[201~?") == ["S", f"{text}?"]
        chat.type(CTRL_D)
        assert (chat.process.wait(10), chat.process.stdout.read()) == (0, b"")


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_ctrl_c_keeps_the_chat_and_reset_forgets_it(open_chat, term):
    with open_chat("-c", 65536, term=term) as chat:
        chat.type("Hi\r")
        shown = chat.process.stdout.read1().decode()
        chat.press(CTRL_C)
        system, turn, reply, last = chat.chat_after("And?")
        assert (system, turn, last) == ("S", "Hi", "And?")
        assert reply and (reply.startswith(shown) or shown.startswith(reply))
        chat.type("/reset\r")
        chat.wait_for(b"afresh")
        assert chat.chat_after("And?") == ["S", "And?"]
        chat.type(CTRL_C)
        assert chat.process.wait(10) == 130


def test_the_chat_outlives_a_turn_past_the_context(open_chat):
    with open_chat("-c", 64, "-n", 4) as chat:
        chat.type("#" * 100 + "\r")
        chat.wait_for(b"context holds 64")
        chat.type("Hi\r")
        chat.wait_for(b"Decode: 4 tokens")
        chat.type("exit\r")
        assert chat.process.wait(10) == 0


def test_bash_completes_commands_flags_and_values(tmp_path):
    program = tmp_path / "ntransformer"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m ntransformer "$@"\n')
    program.chmod(0o755)
    script = """
        eval "$(_NTRANSFORMER_COMPLETE=bash_source ntransformer)"
        compopt() { COMPREPLY=("$@"); }
        for line in "p" "--top" "bench -m m.gguf --kv-type q" "nvme re" "-m mod"; do
            COMP_WORDS=(ntransformer $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
            _ntransformer_completion ntransformer; echo "${COMPREPLY[@]}"
        done
    """
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    lines = subprocess.check_output(["bash", "-c", script], env=env, text=True).splitlines()
    assert lines == ["perplexity plan", "--top-k --top-p", "q8_0", "restore", "-o default"]


def test_the_help_is_grouped_by_purpose(capsys, monkeypatch):
    monkeypatch.setattr("ntransformer.cli.console.show_log", lambda verbose: None)

    def sections(*command):
        assert run([*command, "--help"]) == 0
        return dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", capsys.readouterr().out, re.M))

    assert "Options" not in sections() and "--top-k" in sections()["Sampling"]
    assert "--port" in sections("serve")["Options"] and "--vram" in sections("serve")["Hardware"]
