"""The modes that a model with experts or with recurrent layers cannot have."""

import logging
from dataclasses import replace

from ntransformer.errors import InputError
from ntransformer.options.loading import Options
from ntransformer.program.ops import Program

log = logging.getLogger(__name__)


def fit_modes(options: Options, program: Program) -> Options:
    """Those that change only the speed go off with a notice, and the others are refused."""
    if kind := _kind(program):
        if options.is_lossy:
            raise InputError(
                f"--skip-threshold, --early-exit and --requant-q4k do not work on a model with "
                f"{kind}. Leave them out."
            )
        if program.recurrents:
            log.warning(
                "This model has recurrent layers, whose state cannot be wound back, so speculation "
                "and the reuse of earlier prompts are off."
            )
            return replace(options, spec="off")
        if options.self_spec and options.spec == "auto":
            log.warning("--self-spec does not work on a model with experts, and is off.")
            return replace(options, self_spec=False)
    return options


def check_draft(draft: Program) -> None:
    if kind := _kind(draft):
        raise InputError(f"A model with {kind} cannot be a draft. Choose a small dense one.")


def _kind(program: Program) -> str | None:
    return "recurrent layers" if program.recurrents else "experts" if program.experts else None
