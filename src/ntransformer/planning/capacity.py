"""How many rows, pages and slots of state an executor is to have."""

from dataclasses import replace

from ntransformer.options.loading import Options
from ntransformer.planning.modes import suits_kv_type
from ntransformer.program.batch import PAGE_SIZE, SPARE_WINDOWS, Capacity, WindowRoom, pages_for
from ntransformer.program.frames import FrameLayout
from ntransformer.program.memory import RecurrentLayout
from ntransformer.program.ops import Convolve, DeltaRule, Program

GPU_ROWS, GPU_OUTPUTS = 2048, 256
CPU_ROWS, CPU_OUTPUTS = 512, 128
"""The largest batch. Beyond these a pass is bound by compute, so more rows only cost memory."""

DRAFT_ROWS, DRAFT_OUTPUTS = 256, 64
"""A draft model's largest batch: a chunk of the prompt, and a level of a tree."""

SEQUENCES = 64

BASE_TOKENS = 4096
"""KV for so many comes before the weights. More takes their place only while it is in use."""

DRAFT_CONTEXT = 8192
"""A draft model reads only the end of a longer text, since its KV never gives way."""

FEWEST_STATES, MOST_STATES, STATE_SHARE = 2, 8, 0.02
"""Beyond `parallel`, live slots may take this share of the device's budget."""

FEWEST_JOURNAL_ROWS, JOURNAL_SHARE = 8, 0.015

FEW_CHECKPOINTS, MOST_CHECKPOINTS = 4, 32
"""The first few come before weights in RAM, and the others after."""

CHECKPOINT_TOKENS, CHECKPOINTS_IN_CHAT = 1024, 3
"""There is a use for one at every interval, and for a few near the end of each chat."""


def wanted_capacity(options: Options, context: int, *, on_gpu: bool) -> Capacity:
    """Without recurrent states."""
    parallel, pages = options.parallel, -(-context // PAGE_SIZE)
    rows, outputs = (GPU_ROWS, GPU_OUTPUTS) if on_gpu else (CPU_ROWS, CPU_OUTPUTS)
    rows = max(parallel, min(rows, context * parallel))
    tokens = options.kv_tokens
    return Capacity(
        rows=rows,
        outputs=min(rows, max(outputs, parallel)),
        sequences=min(rows, max(SEQUENCES, parallel)),
        context=context,
        pages=max(pages, -(-tokens // PAGE_SIZE)) if tokens else pages * parallel,
        kv_type=options.kv_type,
    )


def with_pages(capacity: Capacity, layout: FrameLayout, pages: int, parallel: int) -> Capacity:
    """With the windows that `parallel` sequences need, and a share for prefixes to resume from."""
    if not layout.windowed:
        return replace(capacity, pages=pages, windows=None)
    room = WindowRoom(layout.window, 0, layout.full / layout.windowed)
    needed = parallel * room.lease
    needed += int(SPARE_WINDOWS * (room.ratio * pages + needed))
    free = (pages_for(BASE_TOKENS) * layout.parts - pages * layout.full) // layout.windowed
    return replace(
        capacity, pages=pages, windows=room._replace(pages=min(pages, max(needed, free)))
    )


def frames_needed(layout: FrameLayout, capacity: Capacity, *, in_pass: bool = True) -> int:
    """For all that sequences may hold. A pass writes its rows' windows before old ones can go."""
    windows = capacity.windows.pages if capacity.windows else capacity.pages
    windows += in_pass * (pages_for(capacity.rows) + pages_for(capacity.outputs))
    return layout.full * capacity.pages + layout.windowed * min(capacity.pages, windows)


def with_frames(capacity: Capacity, program: Program, parallel: int, tokens: int) -> Capacity:
    """With frames of its own for at most so many tokens in every layer."""
    layout = FrameLayout.of(program, capacity.kv_type)
    capacity = with_pages(capacity, layout, capacity.pages, parallel)
    frames = min(frames_needed(layout, capacity), pages_for(tokens) * layout.parts)
    return replace(capacity, frames=frames)


def with_states(
    capacity: Capacity, program: Program, parallel: int, guesses: int | None, budget: int
) -> Capacity:
    """With the live slots and the journal that a device with that `budget` affords.

    The journal has room for `guesses` at least, and with None there is none.
    """
    layout = RecurrentLayout.of(program)
    if not layout.slot_bytes:
        return replace(capacity, states=0, checkpoints=0, journal=0, states_only_guess=False)
    only_guess = not any(isinstance(op, Convolve | DeltaRule) for op in program.ops)
    affordable = min(MOST_STATES, int(budget * STATE_SHARE) // layout.slot_bytes)
    journal = int(budget * JOURNAL_SHARE) // layout.journal_row_bytes
    return replace(
        capacity,
        states=capacity.sequences if only_guess else max(FEWEST_STATES, parallel, affordable),
        journal=0
        if guesses is None
        else min(capacity.outputs, max(FEWEST_JOURNAL_ROWS, guesses + 1, journal)),
        states_only_guess=only_guess,
    )


def with_checkpoints(capacity: Capacity, parallel: int, most: int) -> Capacity:
    """No more than the pool of pages has a use for."""
    if not capacity.states or capacity.states_only_guess:
        return capacity
    intervals = capacity.pages * PAGE_SIZE // CHECKPOINT_TOKENS
    chats = max(FEWEST_STATES, parallel, min(capacity.states, intervals))
    return replace(capacity, checkpoints=min(most, intervals + CHECKPOINTS_IN_CHAT * chats))


def for_draft_model(capacity: Capacity, program: Program, parallel: int, tokens: int) -> Capacity:
    """With KV for so many `tokens`, or for a context of its own.

    The journal stays as it is, since it gathers a whole tree over several steps.
    """
    context = min(capacity.context, DRAFT_CONTEXT)
    own = replace(
        capacity,
        context=context,
        pages=min(capacity.pages, pages_for(max(context, tokens))),
        rows=min(capacity.rows, max(DRAFT_ROWS, capacity.sequences)),
        outputs=min(capacity.outputs, max(DRAFT_OUTPUTS, capacity.sequences)),
        kv_type=capacity.kv_type if suits_kv_type(program, capacity.kv_type) else "f16",
    )
    return with_frames(own, program, parallel, own.pages * PAGE_SIZE)
