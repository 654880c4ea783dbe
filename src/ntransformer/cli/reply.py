"""Prints one generation: its text on stdout, and its reasoning and statistics on stderr."""

import logging
import sys
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING

from ntransformer.cli import console
from ntransformer.cli.bars import Bars

if TYPE_CHECKING:
    from ntransformer.engine.keywords import Keywords
    from ntransformer.engine.model import Model
    from ntransformer.engine.prompts import Prompt
    from ntransformer.engine.result import Result

log = logging.getLogger(__name__)


class Printer:
    def __init__(
        self, model: "Model", settings: "Keywords", bars: Bars, *, as_json: bool, quiet: bool
    ) -> None:
        self._model, self._settings, self._bars = model, settings, bars
        self._as_json = as_json
        self.quiet = quiet
        self._reasoning = False
        self.pieces: list[str] = []
        """The text of the latest reply, even if it was interrupted."""
        # Only for the first prompt: most of a later one is cached.
        bars.expect("prefill", self._prefill_seconds)

    def reply(self, prompt: "Prompt", *, echo: bool = False) -> None:
        """`echo` shows a raw prompt before its continuation, where both go to a terminal."""
        from ntransformer.engine.generation import token_limit
        from ntransformer.engine.result import Result
        from ntransformer.text.replies.events import Content, Reasoning

        echo = echo and not self.quiet and sys.stdout.isatty() and sys.stderr.isatty()
        self.pieces = []
        try:
            with closing(self._model.events(prompt, **self._settings)) as events:
                for event in events:
                    match event:
                        case Reasoning(text):
                            self._show_reasoning(text)
                        case Content(text):
                            self._show(text, str(prompt) if echo else "")
                        case Result():
                            result = event
        except Exception:
            if self.pieces and not self._as_json and sys.stdout.isatty():
                console.tell("")
            raise
        finally:
            self._bars.clear()
            self._end_reasoning()

        if self._as_json:
            console.write_json({k: v for k, v in asdict(result).items() if k != "logprobs"})
        else:
            console.write("\n")
        limit = token_limit(prompt, self._settings)
        if result.finish_reason == "length" and len(result.tokens) != limit:
            console.tell("Warning: The context is full, so the text stops here. Raise --ctx-size.")
        if self._model.plan.draft is not None and not self.quiet:
            console.tell(_speculation(result), dim=True)
        elif result.stats.drafted_tokens:
            log.info("%s", _speculation(result))
        if not self.quiet:
            if any(result.stats.expert_hits.values()):
                console.tell(_experts(result.stats.expert_hits), dim=True)
            console.tell(_statistics(result), dim=True)

    def _prefill_seconds(self, tokens: int) -> float:
        from ntransformer.decoding.shares import prompt_seconds

        plan = self._model.plan
        return prompt_seconds(tokens, plan.placement.capacity, plan.seconds)

    def _show_reasoning(self, text: str) -> None:
        if not (self.quiet or self._as_json):
            self._reasoning = True
            console.tell(text, end="", dim=True)

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._reasoning = False
            console.tell("\n")

    def _show(self, piece: str, before: str) -> None:
        # Kept first, so that Ctrl-C cannot drop from the chat what the user has seen.
        self.pieces.append(piece)
        self._end_reasoning()
        if not self._as_json:
            if before and len(self.pieces) == 1:
                console.tell(before, end="", dim=True)
            console.write(piece)


def _speculation(result: "Result") -> str:
    stats = result.stats
    return (
        f"Speculation: {stats.accepted_tokens} of {stats.drafted_tokens} guesses accepted, "
        f"{stats.decode_tokens / max(1, stats.decode_passes):.2f} tokens a pass, "
        f"{stats.draft_seconds * 1000:.1f} ms of drafting"
    )


def _experts(hits: Mapping[str, int]) -> str:
    names, total = {"vram": "VRAM", "ram": "RAM", "disk": "disk"}, sum(hits.values())
    shares = (f"{count / total:.0%} from {names[tier]}" for tier, count in hits.items() if count)
    return f"Experts: {', '.join(shares)}"


def _statistics(result: "Result") -> str:
    """The first new token comes from the prompt's last pass, so the decode rate leaves it out."""
    stats = result.stats
    computed = stats.prompt_tokens - stats.cached_tokens
    lines = (
        ("Prompt", computed, computed, stats.prompt_seconds),
        ("Decode", len(result.tokens), stats.decode_tokens, stats.decode_seconds),
    )
    return "\n".join(
        f"{name}: {count} tokens, {seconds * 1000:.1f} ms "
        f"({console.rate(timed / seconds if seconds else 0)} tok/s)"
        for name, count, timed, seconds in lines
    )
