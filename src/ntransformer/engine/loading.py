"""From a model's name to a `Model`, with the quick checks before the slow work."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ntransformer.decoding.loop import Loop
from ntransformer.engine.model import Model
from ntransformer.engine.options import Options
from ntransformer.engine.prompts import Prompter
from ntransformer.engine.speculation import open_draft, speculation_for
from ntransformer.errors import InputError, ModelError
from ntransformer.formats.gguf import ModelFile, open_model
from ntransformer.formats.sources import resolve
from ntransformer.models import trace
from ntransformer.progress import Progress, silent


class Source:
    """A model that has been found and judged from its header, but not loaded."""

    def __init__(self, model: str | os.PathLike[str] | None, progress: Progress = silent) -> None:
        if not isinstance(model, str | os.PathLike | None):
            raise InputError(f"A model is given by its path or name, not as {model!r:.40}.")
        self.file = open_model(resolve(model, progress))
        self.spec, program = trace(self.file.metadata, self.file.tensors)
        self.vocabulary = program.table.rows
        self._progress = progress

    def draft(self, options: Options) -> ModelFile | None:
        """The draft model that the options name, found and checked against this one."""
        return open_draft(self.file, options, self._progress)

    def load(
        self,
        options: Options,
        *,
        chat_template: str | None = None,
        tokenizer_pre: str | None = None,
        check: Callable[[Prompter, int], object] | None = None,
    ) -> Model:
        """`check` gets the prompter and the context before any weight is read, and may raise."""

        def prepare() -> Prompter:
            prompter = self.prompter(pre=tokenizer_pre, chat_template=chat_template)
            if check is not None:
                check(prompter, options.context(self.spec.context))
            return prompter

        def report(stage: str, done: int, total: int) -> None:
            if stage == "load" or prepared.done():
                prepared.result()
            self._progress(stage, done, total)

        draft = self.draft(options)
        # The tokenizer is built while the driver makes its context, which takes as long.
        with ThreadPoolExecutor(1, "tokenizer") as background:
            prepared = background.submit(prepare)
            from ntransformer.engine.wiring import start

            runner = start(self.file, options, report, draft_file=draft)
        loop = Loop(runner, speculation_for(runner, options))
        return Model(loop, prepared.result(), runner.plan, self._progress)

    def prompter(self, *, pre: str | None, chat_template: str | None = None) -> Prompter:
        prompter = Prompter(self.file.metadata, pre=pre, chat_template=chat_template)
        if prompter.tokenizer.size != self.vocabulary:
            raise ModelError(
                f"The model's tokenizer has {prompter.tokenizer.size} tokens, but its weights are "
                f"for {self.vocabulary}. Download or convert it again."
            )
        return prompter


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
    chat_template: str | None = None,
    tokenizer_pre: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Loads a GGUF model, or with None a small default one. The keywords mirror the flags.

    All memory is reserved here. `streaming` is accepted and changes nothing, since tiering is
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
        draft_model=draft_model,
        self_spec=self_spec,
        draft_k=draft_k,
        draft_nodes=draft_nodes,
        skip_threshold=skip_threshold,
        early_exit=early_exit,
        requant_q4k=requant_q4k,
    )
    source = Source(model, progress or silent)
    return source.load(options, chat_template=chat_template, tokenizer_pre=tokenizer_pre)
