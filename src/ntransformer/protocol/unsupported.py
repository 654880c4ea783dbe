"""Fields of other servers that would change the answer, and that are refused for that reason."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ntransformer.errors import FieldError


class Rule(NamedTuple):
    harmless: tuple[object, ...] = ()
    """Values that ask for nothing, beside empty ones. Clients send them as their defaults."""
    remedy: str = "Remove it."


Table = dict[str, Rule]

_SAMPLERS = "Use temperature, top_k, top_p, min_p and the penalties."
_GRAMMARS = "Use json_schema, or grammar with GBNF."
_STATELESS = "The server keeps no conversations: send the whole of one each time."
_OFF, _ZERO = Rule((False,)), Rule((0,))

EVERYWHERE: Table = {
    # llama.cpp's
    **dict.fromkeys(
        ["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range"],
        Rule((0,), _SAMPLERS),
    ),
    **dict.fromkeys(["typical_p", "tfs_z"], Rule((1,), _SAMPLERS)),
    "top_n_sigma": Rule((-1, 0), _SAMPLERS),
    "adaptive_target": Rule((-1,), _SAMPLERS),
    "min_keep": Rule((0, 1)),
    "samplers": Rule(remedy="The order of the samplers is fixed."),
    "n_probs": Rule((0,), "Ask for logprobs."),
    "post_sampling_probs": _OFF,
    "n_indent": _ZERO,
    "t_max_predict_ms": Rule((-1, 0), "Give max_tokens."),
    "lora": Rule(remedy="Merge the adapter into the model."),
    "grammar_lazy": _OFF,
    "grammar_triggers": Rule(),
    "preserved_tokens": Rule(),
    "response_fields": Rule(),
    **dict.fromkeys(["image_data", "images"], Rule(remedy="The model reads only text.")),
    # vLLM's
    **dict.fromkeys(
        ["guided_regex", "guided_choice", "guided_grammar", "structured_outputs"],
        Rule(remedy=_GRAMMARS),
    ),
    "structural_tag": Rule(remedy=_GRAMMARS),
    "logits_processors": Rule(),
    "skip_special_tokens": Rule((True,), "Ask for logprobs, which name each token."),
    "top_a": Rule((0,), _SAMPLERS),
    "use_beam_search": _OFF,
    "min_tokens": Rule((0,), "Give ignore_eos and max_tokens."),
    "stop_token_ids": Rule(remedy="Give their text as stop."),
    "bad_words": Rule(remedy="Ban tokens with logit_bias."),
    "allowed_token_ids": Rule(remedy=_GRAMMARS),
    "include_stop_str_in_output": _OFF,
    "truncate_prompt_tokens": Rule(remedy="Shorten the prompt."),
    "prompt_logprobs": Rule(remedy="Give echo and logprobs to /v1/completions."),
}

IN_CHATS: Table = {
    "reasoning_format": Rule(("auto", "deepseek", "parsed"), "Reasoning always comes apart."),
    "reasoning_budget_message": Rule(),
    "chat_template": Rule(remedy="Start the server with --chat-template."),
    "echo": _OFF,
    "best_of": Rule((1,), "Ask for n, with logprobs."),
    "parse_tool_calls": Rule((True,), "Calls always come apart."),
    "moderation": Rule(),
}

IN_COMPLETIONS: Table = {
    "suffix": Rule(remedy="Put the infill marks in the prompt."),
    "add_special_tokens": Rule((True,), "Give the prompt as token ids."),
}

IN_CHAT_COMPLETIONS: Table = {
    "functions": Rule(remedy="Give them as tools."),
    "function_call": Rule(("auto", "none"), "Give tool_choice."),
    "modalities": Rule((["text"],), "The model writes only text."),
    "audio": Rule(remedy="The model writes only text."),
    "web_search_options": Rule(remedy="Give a search tool that the client runs."),
}

_ONE = Rule((1,), "Only Chat Completions gives several answers.")

IN_RESPONSES: Table = {
    "n": _ONE,
    "n_cmpl": _ONE,
    "previous_response_id": Rule(remedy=_STATELESS),
    "conversation": Rule(remedy=_STATELESS),
    "prompt": Rule(remedy="The server keeps no prompts: give instructions and input."),
    "background": Rule((False,), "Stream the response instead."),
    "context_management": Rule(remedy="Shorten the conversation in the client."),
    "truncation": Rule(("disabled",), "Shorten the conversation in the client."),
}

IN_MESSAGES: Table = {
    "n": _ONE,
    "n_cmpl": _ONE,
    "logprobs": Rule((False,), "Use Chat Completions or Responses."),
    "container": Rule(),
    "mcp_servers": Rule(remedy="Connect to them in the client, and give their tools."),
    "compaction": Rule(remedy="Shorten the conversation in the client."),
    "thread": Rule(remedy=_STATELESS),
    "resumption": Rule(remedy=_STATELESS),
}

_EMPTY_MEANS_ON = frozenset({"web_search_options", "compaction"})


def refuse(fields: Mapping[str, Any], table: Table) -> None:
    for name in sorted(fields.keys() & table.keys()):
        value, rule = fields[name], table[name]
        empty = value in ("", [], {}) and name not in _EMPTY_MEANS_ON
        if not empty and value not in rule.harmless:
            raise FieldError(name, f"{name} is not supported. {rule.remedy}")
