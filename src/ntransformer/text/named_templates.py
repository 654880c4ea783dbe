"""Well-known chat formats, for files that carry no template or a wrong one."""

from types import MappingProxyType


def _turns(turn: str, reply: str, start: str = "") -> str:
    return (
        start
        + "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
        + "{% if add_generation_prompt %}{{ " + reply + " }}{% endif %}"
    )  # fmt: skip


def _turns_without_system(system: str, user: str, assistant: str, reply: str = "''") -> str:
    """A format with no system turn: `system` is put before the text of the next user turn."""
    return (
        "{{ bos_token }}{% set held = namespace(text='') %}{% for m in messages %}"
        "{% if m.role == 'system' %}{% set held.text = held.text + " + system + " %}"
        "{% elif m.role == 'assistant' %}{{ " + assistant + " }}"
        "{% else %}{% set text = held.text + m.content | trim %}{{ " + user + " }}"
        "{% set held.text = '' %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + reply + " }}{% endif %}"
    )


def _mistral(before: str, space: str, after: str = "") -> str:
    """Up to v3. The versions differ in the spaces around their markers."""
    return _turns_without_system(
        r"m.content + '\n\n'",
        f"'{before}[INST]{space}' + text + '{after}[/INST]'",
        f"'{space}' + m.content | trim + eos_token",
    )


def _mistral_v7(space: str) -> str:
    return _turns(
        f"'[SYSTEM_PROMPT]{space}' + m.content + '[/SYSTEM_PROMPT]' if m.role == 'system' else "
        f"'{space}' + m.content + eos_token if m.role == 'assistant' else "
        f"'[INST]{space}' + m.content + '[/INST]'",
        "''",
        start="{{ bos_token }}",
    )


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "")


def named_template(name: str) -> str | None:
    return next((v for k, v in NAMED_TEMPLATES.items() if _folded(k) == _folded(name)), None)


NAMED_TEMPLATES = MappingProxyType(
    {
        "chatml": _turns(
            r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'",
            r"'<|im_start|>assistant\n'",
        ),
        "llama3": _turns(
            r"'<|start_header_id|>' + m.role + '<|end_header_id|>\n\n'"
            " + m.content | trim + '<|eot_id|>'",
            r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
            start="{{ bos_token }}",
        ),
        "llama2": _turns_without_system(
            r"'<<SYS>>\n' + m.content + '\n<</SYS>>\n\n'",
            "'[INST] ' + text + ' [/INST]'",
            "' ' + m.content | trim + ' ' + eos_token + ('' if loop.last else bos_token)",
        ),
        "mistral": _mistral("", " "),
        "mistral-v1": _mistral(" ", " ", " "),
        "mistral-v3": _mistral("", " "),
        "mistral-v3-tekken": _mistral("", ""),
        "mistral-v7": _mistral_v7(" "),
        "mistral-v7-tekken": _mistral_v7(""),
        "gemma": _turns_without_system(
            r"m.content + '\n\n'",
            r"'<start_of_turn>user\n' + text + '<end_of_turn>\n'",
            r"'<start_of_turn>model\n' + m.content | trim + '<end_of_turn>\n'",
            r"'<start_of_turn>model\n'",
        ),
        "phi3": _turns(r"'<|' + m.role + '|>\n' + m.content + '<|end|>\n'", r"'<|assistant|>\n'"),
        "zephyr": _turns(
            r"'<|' + m.role + '|>\n' + m.content + eos_token + '\n'", r"'<|assistant|>\n'"
        ),
    }
)
