"""One request in progress: it takes what the engine draws, and gives events or a whole response."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ntransformer.engine.generation import Delta, Generation
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.framing import Framing


class ResponseBuilder(ABC):
    def __init__(
        self, generations: Sequence[Generation], framing: Framing, *, stream: bool
    ) -> None:
        self.stream = stream
        self.framing = framing
        """A stream that began before its model was loaded puts its own here."""
        self.generations = list(generations)
        self._unfinished = len(generations)

    @property
    def done(self) -> bool:
        return not self._unfinished

    def absorb(self, delta: Delta) -> list[Json]:
        """The events of a stream. Raises whatever error has ended the delta's generation."""
        if delta.finish_reason:
            delta.generation.result()
            self._unfinished -= 1
        events = self._events(delta)
        return events if self.stream else []

    def cancel(self) -> None:
        for generation in self.generations:
            generation.sequence.cancel()

    @abstractmethod
    def opening(self) -> list[Json]:
        """What a stream says before there is any token."""

    @abstractmethod
    def response(self) -> Json: ...

    @abstractmethod
    def _events(self, delta: Delta) -> list[Json]: ...
