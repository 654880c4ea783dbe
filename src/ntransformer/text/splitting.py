"""How each family cuts text into words before byte-level BPE: `tokenizer.ggml.pre`."""

import logging
from dataclasses import dataclass
from types import MappingProxyType

from ntransformer.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Each in turn cuts the pieces that the one before it left."""
    whole_words: bool = False
    """A word that is itself a token skips the merges."""
    add_bos: bool = False
    """What to do when the file does not say."""


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letter: str = r"\p{L}") -> tuple[str]:
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return (f"{_CONTRACTION}|{_LEAD}[{letter}]+|{digits}|{symbols}|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


def _han_apart() -> tuple[str]:
    upper, lower = (f"(?:(?!\\p{{Han}}){case})" for case in (_UPPER, _LOWER))
    words = f"{_LEAD}(?:{upper}*{lower}+|{upper}+{lower}*)(?:{_CONTRACTION})?"
    return (rf"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_ASIAN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _ASIAN_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral lfm2": Splitting(
        _by_letters(_THREE_DIGITS), whole_words=True, add_bos=True
    ),
    "glm4 glm5 smaug-bpe": Splitting(_by_letters(_THREE_DIGITS), whole_words=True),
    "dbrx chatglm-bpe": Splitting(_by_letters(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez": Splitting(_by_letters(_DIGIT)),
    "qwen35": Splitting(_by_letters(_DIGIT, letter=r"\p{L}\p{M}")),
    "gpt-2 phi-2 mpt olmo jais gigachat exaone4 trillion": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "tekken": Splitting(_by_case(_DIGIT), whole_words=True, add_bos=True),
    "inkling2": Splitting(_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"), whole_words=True),
    "gpt-4o llama4 minimax-m2": Splitting(_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?")),
    "kimi-k2": Splitting(_han_apart()),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense": Splitting(_DEEPSEEK_V3),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
SPLITTINGS = MappingProxyType(
    {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}
)

# Fine-tunes rename and add special tokens but keep the learned ones, so the last two learned
# tokens and the id of the first of them identify a vocabulary.
_LANDMARKS = (
    ("llama-bpe", 127998, ("ãĥ¼ãĥ¼", "éĶ¦")),
    ("qwen2", 151641, ("âºŁ", "â½Ĺ")),
    ("smollm", 49150, ("ĠMama", "ectable")),
    ("gpt-2", 50254, ("Ġinformants", "Ġgazed")),
    ("deepseek-coder", 31998, ("Ġcertainty", "ĠShan")),
)


def choose_splitting(declared: str | None, override: str | None, tokens: list[str]) -> Splitting:
    if override is not None:
        if override not in SPLITTINGS:
            families = ", ".join(names.split()[0] for names in _FAMILIES)
            raise InputError(f"Unknown --tokenizer-pre {override!r}. Use one of: {families}.")
        return SPLITTINGS[override]
    # Converters wrote "default" when they did not know.
    if declared and declared != "default" and declared in SPLITTINGS:
        return SPLITTINGS[declared]
    for name, first, landmark in _LANDMARKS:
        if tokens[first : first + len(landmark)] == list(landmark):
            log.info("Recognised the vocabulary as %s", name)
            return SPLITTINGS[name]
    log.warning(
        "The model does not name a known way to split text (tokenizer.ggml.pre is %s), so its "
        "output may be worse. Name one with --tokenizer-pre, such as llama-bpe, qwen2 or gpt-2.",
        repr(declared) if declared else "missing",
    )
    return SPLITTINGS["default"]
