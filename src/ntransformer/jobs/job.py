"""A batch from start to end: what is left to do, who does it, and writing it down."""

import logging
import random
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

from ntransformer.engine.loading import Source
from ntransformer.errors import InputError
from ntransformer.jobs import local
from ntransformer.jobs.input_file import InputFile
from ntransformer.jobs.results_file import ResultsFile
from ntransformer.jobs.rows import Row
from ntransformer.jobs.setup import Setup
from ntransformer.progress import Progress

log = logging.getLogger(__name__)

SAMPLE_ROWS = 128
_LONGEST_SAMPLED = 1 << 22
"""A longer row is unlikely to fit, so it counts as bad instead of being held and read twice."""


@dataclass(frozen=True, slots=True)
class Summary:
    rows: int
    resumed_rows: int
    """Those that earlier runs had done."""
    failed_rows: int
    new_tokens: int
    seconds: float
    first_error: str = ""
    """With its row's number."""


def run_job(
    source_path: Path,
    output: Path,
    setup: Setup,
    ray: str | None,
    progress: Progress,
    *,
    ordered: bool = False,
    chat: bool = False,
) -> Summary:
    if source_path.exists() and output.exists() and source_path.samefile(output):
        raise InputError(f"The output is the input, {source_path}. Give -o another file.")
    requests = InputFile(source_path, chat=chat)
    summary = _answer(requests, output, setup, ray, progress)
    # By their names, since either file may have been saved over since it was opened.
    with closing(ResultsFile(output, requests.rows)) as results:
        if next(results.pending(requests), None):
            raise results.changed()
        if ordered:
            results.sort()
        if results.failed == requests.rows:
            raise InputError(
                f"No row of {source_path} could be answered. {results.first_error}\n"
                f"{output} has each row's error. Delete it before you try again."
            )
    return replace(summary, first_error=results.first_error)


def _answer(
    requests: InputFile, output: Path, setup: Setup, ray: str | None, progress: Progress
) -> Summary:
    source, rows = Source(setup.model, progress), requests.rows
    with ExitStack() as cleanup:
        results = cleanup.enter_context(closing(ResultsFile(output, rows)))
        sample, resumed = _sample(results.pending(requests)), results.done
        if others := results.models - {source.name}:
            log.warning("%s holds results from %s. They are kept.", output, min(others))
        if not sample:
            return Summary(rows, resumed, results.failed, 0, 0.0)
        workload = setup.survey(source, sample, rows - resumed)
        pending = results.pending(requests)
        if ray is None:
            engine = cleanup.enter_context(closing(setup.start(source, workload)))
            steps = local.answer(engine, setup.defaults, pending)
        else:
            from ntransformer.jobs import cluster

            steps = cluster.answer(ray, _for_any_folder(setup), workload, pending)
        began = perf_counter()
        progress("batch", resumed, rows)
        for records in cleanup.enter_context(closing(steps)):
            if records:
                results.append(records)
                progress("batch", results.done, rows)
        if results.done < rows:
            raise InputError(
                f"{requests.path} grew shorter while it was read. Run the command again."
            )
        return Summary(rows, resumed, results.failed, results.tokens, perf_counter() - began)


def _sample(rows: Iterable[Row]) -> list[Row]:
    """From the whole file, which may well be sorted by length."""
    sample: list[Row] = []
    chance = random.Random(0)
    for seen, row in enumerate(rows):
        if len(row.text) > _LONGEST_SAMPLED:
            row = row._replace(text="")
        if seen < SAMPLE_ROWS:
            sample.append(row)
        elif (place := chance.randint(0, seen)) < SAMPLE_ROWS:
            sample[place] = row
    return sample


def _for_any_folder(setup: Setup) -> Setup:
    """Workers do not start in the driver's folder. Names such as hf:... stay as they are."""

    def anchored(name: object) -> str | None:
        path = Path(str(name))
        return None if name is None else str(path.absolute() if path.exists() else name)

    loading = {**setup.loading, "prompt_cache": anchored(setup.loading["prompt_cache"])}
    options = replace(setup.options, draft_model=anchored(setup.options.draft_model))
    return replace(setup, model=anchored(setup.model), options=options, loading=loading)
