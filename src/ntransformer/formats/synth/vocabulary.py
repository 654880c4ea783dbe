"""Made-up byte-level BPE vocabularies of any size. Below 256, token n is byte n."""

from dataclasses import dataclass

import numpy as np

_NORMAL, _CONTROL = 1, 3
_LETTERS = "etaoinshrdlcumwfgypbvkjxqz"


@dataclass(frozen=True, slots=True)
class Dialect:
    """A family's control tokens, which end the vocabulary, and its chat template."""

    pre_tokenizer: str
    controls: tuple[str, ...]
    bos: str
    eos: str
    adds_bos: bool
    template: str


CHATML = Dialect(
    pre_tokenizer="smollm",
    controls=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    bos="<|endoftext|>",
    eos="<|im_end|>",
    adds_bos=False,
    template=(
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
)

LLAMA3 = Dialect(
    pre_tokenizer="llama-bpe",
    controls=(
        *("<|begin_of_text|>", "<|end_of_text|>"),
        *("<|reserved_special_token_0|>", "<|reserved_special_token_1|>"),
        *("<|finetune_right_pad_id|>", "<|reserved_special_token_2|>"),
        *("<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>", "<|python_tag|>"),
        *(f"<|reserved_special_token_{number}|>" for number in range(3, 248)),
    ),
    bos="<|begin_of_text|>",
    eos="<|eot_id|>",
    adds_bos=True,
    template=(
        "{{ bos_token }}{% for message in messages %}"
        "{{ '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' }}"
        "{{ message['content'] | trim }}{{ '<|eot_id|>' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}"
        "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}"
        "{% endif %}"
    ),
)


def vocabulary_metadata(size: int, dialect: Dialect) -> dict[str, object]:
    """The bytes, then ever longer runs of lower-case letters, then the control tokens."""
    ordinary = size - len(dialect.controls)
    if ordinary <= 256:
        raise ValueError(f"a vocabulary needs more than {256 + len(dialect.controls)} tokens")
    tokens = _byte_tokens()
    stems, merges = [tokens[ord(" ")], *_LETTERS], list[str]()
    for stem in stems:
        if len(tokens) >= ordinary:
            break
        longer = [stem + letter for letter in _LETTERS]
        merges += (f"{stem} {letter}" for letter in _LETTERS)
        tokens += longer
        stems += longer
    kinds = np.full(size, _NORMAL, np.int32)
    kinds[ordinary:] = _CONTROL
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": dialect.pre_tokenizer,
        "tokenizer.ggml.tokens": [*tokens[:ordinary], *dialect.controls],
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": merges[: ordinary - 256],
        "tokenizer.ggml.bos_token_id": ordinary + dialect.controls.index(dialect.bos),
        "tokenizer.ggml.eos_token_id": ordinary + dialect.controls.index(dialect.eos),
        "tokenizer.ggml.add_bos_token": dialect.adds_bos,
        "tokenizer.chat_template": dialect.template,
    }


def _byte_tokens() -> list[str]:
    """GPT-2 spells a visible byte as itself, and the others in order from U+0100."""
    substitutes = iter(range(256, 512))
    return [
        chr(byte if chr(byte).isprintable() and byte != 32 else next(substitutes))
        for byte in range(256)
    ]
