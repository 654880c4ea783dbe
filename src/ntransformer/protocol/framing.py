"""How a dialect writes a stream. It needs no model, so a stream can begin while one loads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json, dump_json


class Framing(ABC):
    """Of one stream. Its methods may not run beside each other."""

    def opening(self) -> list[Json]:
        """What can be said before the prompt is known, unless it has been said."""
        return []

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
    def ending(self, error: ApiError | None) -> bytes:
        """The last bytes."""
