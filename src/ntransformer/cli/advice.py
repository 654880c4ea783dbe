"""Words the advice to use a draft."""

from typing import TYPE_CHECKING

from ntransformer.cli import console

if TYPE_CHECKING:
    from ntransformer.engine.draft_advice import Advice
    from ntransformer.engine.loading import Source
    from ntransformer.options.loading import Options
    from ntransformer.planning.plan import Plan


def tell_once(source: "Source", options: "Options", plan: "Plan") -> None:
    from ntransformer.engine.draft_advice import advise_once

    if advice := advise_once(source.file, options, plan):
        console.tell(f"Tip: {sentence(advice)}.")


def sentence(advice: "Advice") -> str:
    draft = advice.draft
    name = console.harmless(draft.name)
    how = f"takes {name}" if advice.on_disk else f"fetches {name} ({console.size(draft.nbytes)})"
    return (
        f"{console.harmless(advice.flags)} {how}, for {console.rate(draft.tok_s)} tok/s, "
        f"{draft.gain:.1f} times this speed (a projection)"
    )


def as_json(advice: "Advice | None") -> dict[str, object] | None:
    if advice is None:
        return None
    return {
        "model": advice.draft.name,
        "on_disk": advice.on_disk,
        "bytes": advice.draft.nbytes,
        "flags": advice.flags,
        "projected_tok_s": advice.draft.tok_s,
        "projected_gain": advice.draft.gain,
    }
