"""Collects what the parsers find, a character at a time, and hands it on as events."""

from collections.abc import Callable
from functools import partial

from ntransformer.text.replies.events import Arguments, CallEnd, CallStart, Event, call_id
from ntransformer.text.replies.forms import Shape

Kind = Callable[[str], Event]


class Transcript:
    def __init__(self) -> None:
        self.calls = 0
        self.thinking = False
        self.open_call: Call | None = None
        self._ids: set[str] = set()
        self._events: list[Event] = []
        self._kind: Kind | None = None
        self._pieces: list[str] = []

    def say(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind is not self._kind:
            self._join()
            self._kind = kind
        self._pieces.append(text)

    def tell(self, *events: Event) -> None:
        self._join()
        self._events += events

    def new_id(self, written: str) -> str:
        """A client pairs results with calls by id, so one that the model repeats is replaced."""
        id = written if written and written not in self._ids else call_id()
        self._ids.add(id)
        return id

    def drain(self) -> list[Event]:
        self._join()
        events, self._events = self._events, []
        return events

    def _join(self) -> None:
        if self._kind and self._pieces:
            self._events.append(self._kind("".join(self._pieces)))
            self._pieces = []


class Call:
    """Text that looks like a call. Until `commit` nothing is told, so it may yet be prose."""

    def __init__(self, transcript: Transcript, name: str = "", id: str = "") -> None:
        self.name, self.id = name, id
        self.committed = self.written = False
        self.bound: tuple[int, Shape] | None = None
        """If a grammar is to bind the arguments: where on the tape they begin, and their shape."""
        self._transcript, self._index = transcript, transcript.calls
        self._kind = partial(Arguments, self._index)
        self._held: list[str] = []

    def add(self, text: str) -> None:
        self.written |= bool(text)
        if self.committed:
            self._transcript.say(self._kind, text)
        else:
            self._held.append(text)

    def commit(self) -> None:
        """Has no effect until the name is known."""
        if self.name and not self.committed:
            self.committed = True
            self._transcript.calls += 1
            self._transcript.open_call = self
            id = self._transcript.new_id(self.id)
            self._transcript.tell(CallStart(self._index, id, self.name))
            self.add("".join(self._held))

    def end(self, *, finished: bool) -> None:
        self.commit()
        self._transcript.open_call = None
        self._transcript.tell(CallEnd(self._index, finished))
