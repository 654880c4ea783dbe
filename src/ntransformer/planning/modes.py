"""Which of the modes that were asked for a model can have, and what is to draft for it."""

from dataclasses import replace
from enum import StrEnum

from ntransformer.errors import InputError
from ntransformer.options.loading import Options
from ntransformer.program.ops import Program
from ntransformer.program.rewrites import has_separable_layers
from ntransformer.program.states import KV_TYPES


class DraftSource(StrEnum):
    """Each is spelt as a message names it."""

    MODEL = "--draft-model"
    SELF = "--self-spec"
    HEAD = "The draft head"

    def optional(self, options: Options) -> bool:
        """Whether the model is to run without it if there is no room for it."""
        if self == DraftSource.HEAD:
            return options.spec != "mtp"
        return self == DraftSource.SELF and not options.draft_nodes


def choose_source(options: Options, *, has_model: bool, has_head: bool) -> DraftSource | None:
    if options.spec == "mtp" and has_model:
        raise InputError(
            "--spec mtp drafts with the model's own head, but --draft-model names a whole model. "
            "Give it the model's mtp- file instead, or leave out one of the two."
        )
    if options.spec == "mtp" and not has_head:
        raise InputError(
            "--spec mtp needs a draft head (MTP), and this model's file has none that can be used. "
            "Give its mtp- file with --draft-model, or leave --spec out."
        )
    if not options.drafts:
        return None
    if options.self_spec:
        return DraftSource.SELF
    return DraftSource.MODEL if has_model else DraftSource.HEAD if has_head else None


def fit_modes(options: Options, program: Program, context: int) -> tuple[Options, tuple[str, ...]]:
    """Those that change only the speed go off with a notice, and the others are refused."""
    notices = []
    if (options.ctx_size or 0) > context:
        notices.append(f"The context is limited to the model's own, {context} tokens.")
    if not suits_kv_type(program, options.kv_type):
        raise InputError(
            f"--kv-type {options.kv_type} does not suit a head size of "
            f"{program.states[0].head_size}. Use f16."
        )
    kind = "experts" if program.experts else "layers that cannot be left out singly"
    is_plain = not program.experts and has_separable_layers(program)
    if not is_plain and options.is_lossy:
        raise InputError(
            "--skip-threshold, --early-exit and --requant-q4k do not work on a model with "
            f"{kind}. Leave them out."
        )
    if not is_plain and options.self_spec and options.drafts:
        notices.append(f"--self-spec does not work on a model with {kind}, and is off.")
        options = replace(options, self_spec=False)
    return options, tuple(notices)


def suits_kv_type(program: Program, kv_type: str) -> bool:
    return all(state.head_size % KV_TYPES[kv_type].block_size == 0 for state in program.states)
