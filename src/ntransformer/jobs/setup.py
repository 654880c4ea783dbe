"""What an engine needs to be started for a batch, here or on another machine."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean
from typing import Any

from ntransformer.engine.core import Engine
from ntransformer.engine.generation import MAX_TOKENS
from ntransformer.engine.loading import Source
from ntransformer.jobs.rows import Row, Task
from ntransformer.options.loading import Options
from ntransformer.planning.batching import Workload
from ntransformer.protocol.request_parser import RESPONSES, RequestParser

log = logging.getLogger(__name__)

_CHAT = re.compile(f'"messages"|"{RESPONSES}"')


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    model: str | None
    options: Options
    parallel: int | None
    loading: Mapping[str, Any]
    """Keywords for `Source.start`."""
    defaults: Mapping[str, Any]

    def survey(self, source: Source, sample: Sequence[Row], rows: int) -> Workload:
        """The workload of `rows` rows that are like the sample."""
        template, context = self.loading["chat_template"], self.options.context(source.spec.context)
        prompter = source.prompter(pre=self.loading["tokenizer_pre"], chat_template=template)
        if template is not None or all(row.is_chat or _CHAT.search(row.text) for row in sample):
            prompter.template  # noqa: B018 - a bad or missing one is the job's fault, not a row's
        parser = RequestParser(source.name, prompter, context, self.defaults, can_save=True)
        requests = [g.sequence.request for row in sample for g in Task(row, parser).generations]
        if not requests:
            return Workload(1, 1, 1)
        prompts = [request.prompt for request in requests]
        limits = (MAX_TOKENS if r.max_tokens is None else r.max_tokens for r in requests)
        shared = takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))
        return Workload(
            sequences=round(rows * len(requests) / len(sample)),
            prompt_tokens=fmean(map(len, prompts)),
            new_tokens=fmean(
                min(n, context - len(p)) for n, p in zip(limits, prompts, strict=True)
            ),
            shared_tokens=max(0, len(list(shared)) - 1),
        )

    def start(self, source: Source, workload: Workload) -> Engine:
        options = source.for_batch(self.options, workload, self.parallel)
        log.info("KV is sized for %d rows at once.", options.parallel)
        return source.start(options, **self.loading)
