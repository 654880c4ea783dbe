"""The line editor of a chat at a terminal."""

import os
import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output.vt100 import Vt100_Output


def make_editor() -> PromptSession[str]:
    """It draws on stderr, so that a redirected stdout holds nothing but replies."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def break_the_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c")
    def discard_or_leave(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    output = Vt100_Output.from_pty(sys.stderr, os.environ.get("TERM"))
    # A terminal that does not report the cursor's place would earn a warning.
    output.enable_cpr = False
    return PromptSession(
        [("ansigreen bold", "> ")], key_bindings=keys, output=output, enable_suspend=True
    )
