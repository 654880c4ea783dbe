"""From a model's name to a `Model`, with the quick checks before the slow work."""

import contextlib
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ntransformer.decoding.loop import Loop
from ntransformer.engine.core import Engine
from ntransformer.engine.draft_files import (
    as_found,
    check_is_whole,
    is_auto,
    is_side_file,
    open_draft,
)
from ntransformer.engine.model import Model
from ntransformer.engine.prompts import Prompter
from ntransformer.engine.speculation import speculation_for
from ntransformer.errors import InputError, ModelError, UnsupportedError
from ntransformer.formats.gguf.model_file import ModelFile, UnsupportedTypesError, open_model
from ntransformer.models import trace
from ntransformer.models.spec import Spec
from ntransformer.options.loading import Options
from ntransformer.planning.batching import Workload, choose_contexts, choose_parallel
from ntransformer.planning.context import in_words
from ntransformer.planning.plan import Plan
from ntransformer.planning.planner import Hardware, Programs, plan
from ntransformer.program.ops import Program
from ntransformer.progress import Progress, silent
from ntransformer.sources import ollama
from ntransformer.sources.resolve import Name, Opener, on_the_hub, resolve
from ntransformer.text.files import given_template
from ntransformer.text.tokenizer import tokenizer_lacks

T = TypeVar("T")


class Source:
    """A model that has been found and judged from its header, but not loaded."""

    def __init__(
        self, model: Name, progress: Progress = silent, opener: Opener | None = None
    ) -> None:
        """`opener` finds it and its draft. With none, they are downloaded or converted."""
        if not isinstance(model, str | os.PathLike | None):
            raise InputError(f"A model is given by its path or name, not as {model!r:.40}.")
        self._opener = opener or partial(_fetched, progress=progress)
        self.file = _open(model, self._opener)
        self._given = model
        check_is_whole(self.file)
        self.spec, program = _traced(self.file)
        self.vocabulary = program.table.rows
        self._progress = progress
        self._prompters: dict[tuple[str | None, str | None], Prompter] = {}
        self._auto_drafts: dict[Options, ModelFile | None] = {}

    @property
    def name(self) -> str:
        if isinstance(self._given, str) and self._given.startswith(ollama.PREFIX):
            return self._given.removeprefix(ollama.PREFIX).partition("@")[0]
        return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", self.file.name)

    def draft(
        self, options: Options, planned: Callable[[Options], Plan] | None = None
    ) -> ModelFile | None:
        """The draft model or side file that the options name, checked against this model.

        `auto` chooses by the plan with no draft, which `planned` gives if for another machine.
        """
        if not (options.drafts and is_auto(options.draft_model)):
            return open_draft(self.file, options, self._opener)
        from ntransformer.engine.auto_draft import choose_draft

        # A server or a batch sizes its KV around the draft, so the choice has to outlast that.
        key = replace(options, parallel=1, kv_tokens=None)
        if key not in self._auto_drafts:
            planned = planned or partial(self._choose, choice=plan)
            self._auto_drafts[key] = choose_draft(self.file, options, planned, self._opener)
        return self._auto_drafts[key]

    def context_of(self, planned: Plan, options: Options) -> str:
        return in_words(planned.placement, options.context(self.spec.context))

    def for_batch(self, options: Options, workload: Workload, parallel: int | None) -> Options:
        """With KV for `parallel` of the workload's sequences, or for as many as are quickest."""
        if parallel is None:
            parallel = self._choose(options, partial(choose_parallel, workload=workload))
        return workload.sized(options, parallel)

    def for_server(self, options: Options) -> Options:
        """With KV for as many contexts as cost a lone user no speed."""
        return replace(options, parallel=self._choose(options, choose_contexts))

    def _choose(self, options: Options, choice: Callable[[Programs, Hardware, Options], T]) -> T:
        from ntransformer.engine.wiring import as_if_starting

        draft = self.draft(options)
        with as_if_starting(self.file, options, draft, self._progress) as given:
            return choice(*given, as_found(options, draft))

    def load(self, options: Options, **keywords: Any) -> Model:
        return Model(self.start(options, **keywords), self._progress)

    def start(
        self,
        options: Options,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        tokenizer_pre: str | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        check: Callable[[Prompter, int], object] | None = None,
    ) -> Engine:
        """`check` gets the prompter and the context before any weight is read, and may raise."""
        template = None if chat_template is None else given_template(chat_template)

        def prepare() -> Prompter:
            prompter = self.prompter(pre=tokenizer_pre, chat_template=template)
            if template is not None:
                prompter.template  # noqa: B018 - one that was asked for must work
            if check is not None:
                check(prompter, options.context(self.spec.context))
            return prompter

        def report(stage: str, done: int, total: int) -> None:
            if stage == "load" or prepared.done():
                prepared.result()
            self._progress(stage, done, total)

        draft, folder = self.draft(options), None
        if prompt_cache is not None:
            from ntransformer.engine.saved_prompts import prepare_folder

            folder = prepare_folder(prompt_cache)
        # The tokenizer is built while the driver makes its context, which takes as long.
        with ThreadPoolExecutor(1, "tokenizer") as background:
            prepared = background.submit(prepare)
            from ntransformer.engine.wiring import start

            runner = start(self.file, options, report, draft_file=draft)
        loop = Loop(runner, speculation_for(runner, options), runner.seconds)
        engine = Engine(self.name, loop, prepared.result(), lambda: runner.plan)
        if folder is not None:
            from ntransformer.engine.idle_prompts import FOLDER, IdlePrompts
            from ntransformer.engine.saved_prompts import SavedPrompts, identify_state

            identity, sizes = identify_state(self.file, options, runner)
            engine.saved = SavedPrompts(folder, identity, loop, sizes)
            # A batch's rows have no next turn.
            if not options.kv_tokens:
                loop.cache.on_eviction = IdlePrompts(folder / FOLDER, identity, loop, sizes).keep
                runner.room.chooser.is_idle_saved = True
        return engine

    def check_tokenizer(self) -> None:
        # A splitting that is named gives no warning about the file's own.
        self.prompter(pre="default")

    def prompter(self, *, pre: str | None, chat_template: str | None = None) -> Prompter:
        if known := self._prompters.get((pre, chat_template)):
            return known
        prompter = Prompter(self.file.metadata, pre=pre, chat_template=chat_template)
        if prompter.tokenizer.size != self.vocabulary:
            raise ModelError(
                f"The model's tokenizer has {prompter.tokenizer.size} tokens, but its weights are "
                f"for {self.vocabulary}. Download or convert it again."
            )
        return self._prompters.setdefault((pre, chat_template), prompter)


def _open(model: Name, opener: Opener) -> ModelFile:
    """Another quantization is no remedy for a file that lacks more than its types."""
    try:
        return opener(model)
    except UnsupportedTypesError as types:
        try:
            _traced(types.outline)
        except UnsupportedError as more:
            raise UnsupportedError(more.lacks + types.lacks, more.remedy, types.what) from None
        except ModelError:
            raise types from None
        if more_lacks := tokenizer_lacks(types.outline.metadata):
            raise UnsupportedError(types.lacks + more_lacks, what=types.what) from None
        raise


def _traced(file: ModelFile) -> tuple[Spec, Program]:
    """Alone, the tokenizer is refused only when it is needed, which for `bench` is never."""
    try:
        return trace(file.metadata, file.tensors)
    except UnsupportedError as error:
        raise UnsupportedError(error.lacks + tokenizer_lacks(file.metadata), error.remedy) from None


def _fetched(model: Name, progress: Progress) -> ModelFile:
    if on_the_hub(model):
        check_worth_fetching(model, progress)
    return open_model(resolve(model, progress))


def check_worth_fetching(model: Name, progress: Progress) -> None:
    """Raises why it would not load. A draft head passes, since it loads beside its model."""
    from ntransformer.sources.outlines import Outlines

    outlines = Outlines(progress)
    # A conversion refuses what it cannot make before it fetches the weights.
    if outlines.is_published(model):
        with contextlib.suppress(UnsupportedTypesError):
            if is_side_file(outlines.open(model)):
                return
        Source(model, progress, outlines.open).check_tokenizer()


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    ctx_size: int | None = None,
    parallel: int = 1,
    device: str = "auto",
    vram: str | int | None = None,
    ram: str | int | None = None,
    threads: int | None = None,
    cpu_assist: str = "auto",
    kv_type: str = "f16",
    io: str = "auto",
    streaming: bool = False,
    spec: str = "auto",
    draft_model: str | os.PathLike[str] | None = None,
    self_spec: bool = False,
    draft_k: int | None = None,
    draft_nodes: int | None = None,
    skip_threshold: float | None = None,
    early_exit: float | None = None,
    requant_q4k: bool = False,
    chat_template: str | os.PathLike[str] | None = None,
    tokenizer_pre: str | None = None,
    prompt_cache: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Model:
    """Loads a GGUF model, or with None a small default one. The keywords mirror the flags.

    All memory is set aside here. `streaming` is accepted and changes nothing, since tiering is
    automatic. `progress` is called with a stage, the amount done and the total.
    """
    options = Options(
        ctx_size=ctx_size,
        parallel=parallel,
        device=device,
        vram=vram,
        ram=ram,
        threads=threads,
        cpu_assist=cpu_assist,
        kv_type=kv_type,
        io=io,
        spec=spec,
        draft_model=ollama.with_store(draft_model, os.environ),
        ollama_store=ollama.chosen_store(os.environ),
        self_spec=self_spec,
        draft_k=draft_k,
        draft_nodes=draft_nodes,
        skip_threshold=skip_threshold,
        early_exit=early_exit,
        requant_q4k=requant_q4k,
    )
    if not isinstance(chat_template, str | os.PathLike | None):
        raise InputError(f"chat_template must be text or a path, not {chat_template!r:.40}.")
    if not isinstance(prompt_cache, str | os.PathLike | None):
        raise InputError(f"prompt_cache must be the path of a folder, not {prompt_cache!r:.40}.")
    return Source(ollama.with_store(model, os.environ), progress or silent).load(
        options, chat_template=chat_template, tokenizer_pre=tokenizer_pre, prompt_cache=prompt_cache
    )
