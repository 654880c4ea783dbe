"""Values that a flag accepts, but that hardly anyone means."""

import os

import click


def warning(flag: str, typed: str, value: str) -> str | None:
    """`flag` is the long name. A value that cannot be used at all is refused with its remedy."""
    try:
        number = float(value)
    except ValueError:
        return _about_text(flag, value)
    remark = _about_number(flag, typed, number)
    return remark and f"{typed} {value} {remark}"


def _about_number(flag: str, typed: str, number: float) -> str | None:
    match flag:
        case "--temperature" if typed == "-t" and number.is_integer() and number not in (0, 1):
            return f"sets the temperature. For llama.cpp's threads, write --threads {number:g}."
        case "--temperature" if number > 2:
            return "makes the text close to random. The usual range is 0 to 1.5."
        case "--top-p" | "--min-p" if 2 <= number <= 100:
            name = flag.removeprefix("--").capitalize()
            raise click.UsageError(
                f"{name} is a fraction from 0 to 1. For {number:g}%, write {flag} {number / 100:g}."
            )
        case "--top-p" if number == 0:
            return "keeps only the likeliest token. To switch it off, write --top-p 1."
        case "--min-p" if 0.5 < number <= 1:
            return "drops nearly every token. It is usually 0.05, and --top-p 0.9 or so."
        case "--repeat-penalty" if 0 < number < 1:
            return "rewards repetition. 1 is off, and 1.1 is a mild penalty."
        case "--repeat-penalty" if 2 < number <= 1000:
            return "all but bans each recent token. 1 is off, and 1.1 is a mild penalty."
        case "--seed" if number == -1:
            return "gives the same text each time. For llama.cpp's random seed, write -s -1."
        case "--ctx-size" if 0 < number < 16:
            return f"is a context of {number:g} tokens. For {number:g}K, write {number * 1024:g}."
        case "--threads" if number > 4 * (cpus := os.cpu_count() or number):
            return f"is far more than the {cpus} processors here. Leave it out for the best count."
    return None


def _about_text(flag: str, value: str) -> str | None:
    is_file = ("." in value or "/" in value) and os.path.isfile(value)  # noqa: PTH113
    match flag:
        case "--prompt" if is_file:
            return f"The prompt is the text {value!r}. To read that file, use -f."
        case "--system" if is_file:
            return f'--system is the text {value!r}. To read that file, write "$(cat FILE)".'
        case "--stop" if "\\n" in value:
            return "--stop has a backslash and an n. For a newline, write $'\\n' in the shell."
    return None
