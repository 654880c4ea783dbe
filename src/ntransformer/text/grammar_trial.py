"""Compiles a grammar in a child process first.

llguidance recurs on the machine's stack, and copies a subschema wherever two meet. A few kilobytes
can overflow the one or fill the memory with the other, and neither can be caught in this process.
"""

import signal
import subprocess
import sys

from llguidance import _lib

MAX_GRAMMAR = 8_000_000
MAX_SECONDS = 5
"""Of the child's own processor time, so that a busy machine refuses nothing."""
MAX_BYTES = 1 << 29
MAX_SYMBOLS = 2_000_000

_STACK_BYTES = 3 << 19
"""Less than any of our threads has."""

# It loads the extension alone, since importing the package takes five times as long.
_CHILD = f"""
import resource as r, sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
for kind, most in (
    (r.RLIMIT_CORE, 0), (r.RLIMIT_CPU, {MAX_SECONDS}),
    (r.RLIMIT_AS, {MAX_BYTES}), (r.RLIMIT_STACK, {_STACK_BYTES}),
):
    hard = r.getrlimit(kind)[1]
    r.setrlimit(kind, (most if hard < 0 else min(most, hard), hard))
loader = ExtensionFileLoader("llguidance._lib", sys.argv[1])
lib = loader.create_module(ModuleSpec(loader.name, loader, origin=loader.path))
loader.exec_module(lib)
limits = lib.LLParserLimits(max_grammar_size={MAX_SYMBOLS}, initial_lexer_fuel={10 * MAX_SYMBOLS})
fault = lib.LLMatcher.validate_grammar(sys.stdin.buffer.read().decode(), limits=limits)
sys.stdout.buffer.write(fault[:4000].encode())
"""


def trial(grammar: str) -> str:
    """What is wrong with the grammar, or nothing if it is safe to compile."""
    if len(grammar) > MAX_GRAMMAR:
        return f"it is longer than the limit of {MAX_GRAMMAR:,} characters"
    command = [sys.executable, "-I", "-S", "-c", _CHILD, _lib.__file__]
    # In a session of its own, Ctrl-C cannot pass for a fault of the grammar's.
    child = subprocess.run(
        command, input=grammar.encode(), capture_output=True, start_new_session=True, check=False
    )
    if child.returncode == -signal.SIGXCPU:
        return f"compiling it ran past the limit of {MAX_SECONDS} s"
    if child.returncode == -signal.SIGSEGV:
        return "it chains more parts, one within or after another, than the compiler's stack holds"
    if child.returncode == -signal.SIGABRT or b"MemoryError" in child.stderr:
        return f"compiling it took more than the limit of {MAX_BYTES >> 20} MiB"
    if child.returncode:
        last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"the compiler ended with status {child.returncode} ({last:.100})"
    return child.stdout.decode()
