"""One request in progress: it takes what the engine draws, and gives events or a whole response."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ntransformer.engine.generation import Delta, Generation
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json, dump_json


class ResponseBuilder(ABC):
    """The methods that return bytes may run beside `absorb`, though not beside each other."""

    def __init__(self, generations: Sequence[Generation], *, stream: bool) -> None:
        self.stream = stream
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

    def encode(self, events: Sequence[Json]) -> bytes:
        """As server-sent events, in the order in which they are sent."""
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), dump_json(event))
            for event in events
        )

    def keep_alive(self) -> bytes:
        """For a stream that has nothing to say."""
        return b": working\n\n"

    @abstractmethod
    def opening(self) -> list[Json]:
        """What a stream says before there is any token."""

    @abstractmethod
    def ending(self, error: ApiError | None) -> bytes:
        """The last bytes of a stream."""

    @abstractmethod
    def response(self) -> Json: ...

    @abstractmethod
    def _events(self, delta: Delta) -> list[Json]: ...
