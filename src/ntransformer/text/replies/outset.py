"""What a request settles about how its reply is to be read."""

from dataclasses import dataclass, field

from ntransformer.text.conversation import Stage
from ntransformer.text.replies.forms import Form, Tools


@dataclass(frozen=True, slots=True, kw_only=True)
class Outset:
    """What is known of a reply before its first token."""

    form: Form
    tools: Tools = field(default_factory=dict)
    """Those that it may call."""
    stage: Stage = "open"
    thinks: bool = True
    """The template knows of thoughts. A free reply may hold one all the same."""
    prefilled: bool = False
    """It goes on from text, so white space at its start is part of it."""
    bound: bool = False
    """A grammar binds all that follows the thought."""
    forced: bool = False
    """The grammar leaves no choice but to call."""
    strict: frozenset[str] = frozenset()
    """In a reply that is otherwise free, the tools whose arguments a grammar binds."""

    @property
    def primed(self) -> str:
        return "" if self.prefilled else self.form.primed

    @property
    def after_closer(self) -> bool:
        """The prompt has closed the thought, and no answer has begun."""
        return self.stage == "answer" and self.thinks and not self.prefilled
