"""The models that a server offers, and which of them a request means."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ntransformer.engine.core import Engine
from ntransformer.engine.prompts import Prompter
from ntransformer.errors import FieldError
from ntransformer.progress import Progress
from ntransformer.protocol.api_errors import UnknownModelError
from ntransformer.protocol.bodies import parse_json
from ntransformer.protocol.request_parser import named_model


class Opened(Protocol):
    """A model whose header has been read."""

    def prompter(self) -> Prompter: ...

    def start(self) -> Engine: ...


@dataclass(frozen=True, slots=True, eq=False)
class Served:
    """It holds nothing of the file, so a server may offer any number."""

    name: str
    open: Callable[[Progress], Opened]
    spellings: frozenset[str] = frozenset()
    """Other names for it, which count where they fit no other model."""
    is_default: bool = False
    """For requests that name no model."""


class Roster:
    def __init__(self, models: Sequence[Served]) -> None:
        self._models = {model.name: model for model in models}

    def __iter__(self) -> Iterator[Served]:
        return iter(self._models.values())

    def __len__(self) -> int:
        return len(self._models)

    @property
    def only(self) -> Served | None:
        """A lone model answers whatever a request names."""
        return next(iter(self)) if len(self) == 1 else None

    def meant_by(self, body: bytes) -> Served:
        if (name := named_model(parse_json(body))) is not None:
            return self.named(name)
        if default := next((model for model in self if model.is_default), None):
            return default
        raise FieldError("model", f"The request names no model. {self._choices()}")

    def named(self, name: str) -> Served:
        if name in self._models:
            return self._models[name]
        folded = name.casefold()
        found = [m for m in self if folded in map(str.casefold, (m.name, *m.spellings))]
        if len(found) == 1:
            return found[0]
        fault = "fits several models" if found else "is not a model of this server"
        raise UnknownModelError(f"{name!r:.120} {fault}. {self._choices()}")

    def _choices(self) -> str:
        return f"Set model to one of: {', '.join(self._models)}."
