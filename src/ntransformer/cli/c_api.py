"""The `c-api` command."""

import re
from pathlib import Path

import click

from ntransformer import capi
from ntransformer.cli import console
from ntransformer.errors import StorageError


@click.command("c-api")
@click.option("--cflags", is_flag=True, help="Flags for the compiler.")
@click.option("--libs", is_flag=True, help="Flags for the linker.")
@click.option("--libdir", is_flag=True, help="The folder of the library and of ntransformer.pc.")
def c_api(cflags: bool, libs: bool, libdir: bool) -> None:
    """Print the compiler flags for the C library.

    \b
      cc main.c $(ntransformer c-api --cflags --libs)
    """
    if libdir == (cflags or libs):
        raise click.UsageError("Give --cflags, --libs or both, or else --libdir.")
    folder = Path(capi.__file__).resolve().parent
    if not (folder / "libntransformer.so").exists():
        raise StorageError(f"{folder} lacks the C library. Run `make setup`, or install again.")
    words = [f"-I{folder / 'include'}"] if cflags else []
    words += [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lntransformer"] if libs else []
    console.write(f"{folder if libdir else ' '.join(map(_escape, words))}\n")


def _escape(word: str) -> str:
    """Only where a Makefile needs it: `$(...)` in a shell would keep quotes as they are."""
    return re.sub(r"""[\s\\'"`$&|;<>()*?#]""", r"\\\g<0>", word)
