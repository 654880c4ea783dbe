"""A loaded model as the front ends see it: the Python API, the server and batch jobs."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sequence import Sequence
from ntransformer.engine.generation import Delta, Generation
from ntransformer.engine.prompts import Prompter
from ntransformer.errors import InputError, StorageError
from ntransformer.planning.plan import Plan

if TYPE_CHECKING:
    from ntransformer.engine.saved_prompts import SavedPrompts


@dataclass(slots=True)
class Engine:
    name: str
    loop: Loop
    prompter: Prompter
    current_plan: Callable[[], Plan]
    saved: "SavedPrompts | None" = None

    @property
    def plan(self) -> Plan:
        """Passes correct its rates, and a draft may give up its memory."""
        return self.current_plan()

    def run(self, generations: Iterable[Generation]) -> Generator[list[Delta], None, None]:
        """Finishes the generations, and yields what each step adds to them.

        They are drawn as `Loop.run` draws sequences, so the iterable may be endless or a queue.
        """
        active: dict[Sequence, Generation] = {}

        def admit(generation: Generation) -> Sequence:
            active[generation.sequence] = generation
            return generation.sequence

        with closing(self.loop.run(map(admit, generations))) as steps:
            for updates in steps:
                deltas = [active[update.sequence].absorb(update) for update in updates]
                for delta in deltas:
                    if delta.past_prompt and delta.generation.save_prompt:
                        self._save(delta.generation)
                for sequence in [each for each in active if each.cancelled]:
                    del active[sequence]
                yield deltas

    def check(self, generation: Generation) -> Generation:
        if generation.save_prompt and self.saved is None:
            raise InputError("There is nowhere to save the prompt. Give --prompt-cache a folder.")
        return generation

    def close(self) -> None:
        self.loop.close()

    def _save(self, generation: Generation) -> None:
        assert self.saved is not None
        generation.save_prompt = False
        try:
            self.saved.save(generation.sequence.request.prompt)
        except StorageError as error:
            generation.sequence.error = error
