"""Features work together: whatever the mix, a run gives the tokens of the plain one."""

import random
import weakref
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple

import pytest

from ntransformer.decoding.logits_processors import Bias
from ntransformer.devices.cuda.driver import Driver
from ntransformer.engine.generation import Extras, Generation
from ntransformer.engine.loading import Source
from ntransformer.engine.model import Model
from ntransformer.engine.wiring import plan_model
from ntransformer.errors import BudgetError
from ntransformer.options.loading import Options
from ntransformer.planning.placement import Tier
from ntransformer.program.sampling import draw_token
from ntransformer.progress import silent
from ntransformer.storage.memory import HostBuffer
from ntransformer.text.grammar import Grammars
from tests.planning.models import needed
from tests.support.devices import Target
from tests.support.guessable import write_guessable
from tests.support.tiny import write_tiny

FAMILIES = {
    "dense": {"family": "llama"},
    "windowed": {"family": "gpt-oss"},
    "MoE": {"family": "glm4moe", "head": True},
    "hybrid": {"family": "qwen35", "head": True, "merged": True},
    "hybrid MoE": {"family": "qwen35moe", "head": True},
    "SmolLM3": {"family": "smollm3"},
    "Qwen3-Next": {"family": "qwen3next", "head": True},
    "Qwen4": {"family": "qwen4exp", "head": True},
    "small Gemma": {"family": "gemma4"},
    "Gemma MoE": {"family": "gemma4", "experts": 8},
    "latent": {"family": "deepseek2", "head": True},
    "looped": {"family": "inkling2_loop", "calm": True},
    "Muse Glimmer": {"family": "muse-glimmer"},
}
NARROW = {"width": 128, "heads": 2, "kv_heads": 1, "ffn": 256, "expert_ffn": 128}
SOURCES = [
    (family, source)
    for family, source in product(FAMILIES, ("none", "lookup", "model", "head"))
    if source != "head" or "head" in FAMILIES[family]
]
GRAMMAR = r'start: "[" /[A-D]{2,4}/ ("," /[A-D]{2,4}/)*'
CONTEXT, NEW_TOKENS = 160, 10


class Mix(NamedTuple):
    batched: bool
    reuses: bool
    grammar: bool
    cancels: bool
    sampled: bool


def mixes(rng):
    """Six mixes in which every two features meet in all four ways, and other ones for each load."""
    columns = rng.sample(["111000", "110100", "101010", "100101", "100011"], 5)
    flips = [rng.choice("01") for _ in columns]
    pairs = list(zip(columns, flips, strict=True))
    return [Mix(*(column[row] == flip for column, flip in pairs)) for row in range(6)]


def test_the_mixes_cover_every_pair():
    chosen = mixes(random.Random(0))
    pairs = [{(mix[a], mix[b]) for mix in chosen} for a in range(5) for b in range(a)]
    assert list(map(len, pairs)) == [4] * 10


@pytest.fixture(scope="module")
def files(tmp_path_factory, cache_home):
    folder = tmp_path_factory.mktemp("crossing")

    @cache
    def write(family, layers, narrow=False):
        """With a layer fewer, a model drafts well enough for itself to be accepted."""
        path = folder / f"{'narrow ' * narrow}{family}{layers}.gguf"
        return write_tiny(path, layers=layers, **FAMILIES[family], **(NARROW if narrow else {}))

    return write


@pytest.fixture
def allocated(monkeypatch):
    """The bytes that are held in each memory, as the allocators themselves see them."""
    host, device = weakref.WeakValueDictionary(), {}
    create, allocate, free = HostBuffer.__init__, Driver.allocate, Driver.free

    def counted_create(self, nbytes):
        create(self, nbytes)
        host[self.address, nbytes] = self.array.base

    def counted_allocate(self, nbytes):
        device[address := allocate(self, nbytes)] = nbytes
        return address

    monkeypatch.setattr(HostBuffer, "__init__", counted_create)
    monkeypatch.setattr(Driver, "allocate", counted_allocate)
    monkeypatch.setattr(Driver, "free", lambda self, at: (device.pop(at, 0), free(self, at)))
    return lambda: {Tier.RAM: sum(n for _, n in host), Tier.VRAM: sum(device.values())}


def reaching(tier, source, options):
    """The first of some shrinking budgets that puts weights in that tier."""

    def plan(options):
        return plan_model(source.file, options, draft_file=source.draft(options))

    whole, tiers = plan(options), list(Tier)[options.device == "cpu" :]
    for memory, below in pairwise(tiers):
        budget = needed(plan(options), memory) + (1 << 20)
        options = replace(options, **{memory: budget})
        step, found = (whole.vram_bytes + whole.ram_bytes) // 4, plan(options)
        while below in tiers[: tiers.index(tier) + 1] and not held(found, below):
            assert step, f"no budget puts weights in {below}"
            smaller = replace(options, **{memory: getattr(options, memory) - step})
            try:
                options, found = smaller, plan(smaller)
            except BudgetError:
                step //= 2
    return options


def held(plan, tier):
    """Of the layers' weights: a table may stay in its file whatever the budget."""
    return sum(share.nbytes for share in plan.shares() if share.tier == tier)


class Case:
    def __init__(self, path, device, tier, **drafting):
        source = Source(path)
        options = Options(device=device, ctx_size=CONTEXT, threads=1, parallel=2, **drafting)
        self.engine = source.start(reaching(tier, source, options))
        assert held(self.engine.plan, tier)
        self.grammars = Grammars(self.engine.prompter.tokenizer)
        self.runs, self.accepted = [], 0

    def generation(self, prompt, mix, seed):
        processors = (Bias({}, 0.2, 0.1), self.grammars.guide(GRAMMAR)) if mix.grammar else ()
        settings = {"max_tokens": NEW_TOKENS, "seed": seed, "temperature": 0.8 * mix.sampled}
        extras = Extras(processors=processors, logprobs=1 if seed % 3 == 0 else None)
        return Generation(self.engine.prompter, CONTEXT, prompt, settings, extras)

    def run(self, mix, rng):
        """A prompt that reuses goes on from an earlier answer, or forks from its prompt."""
        prompts = [rng.choices(b"ABCD,", k=rng.randint(3, 20)) for _ in range(1 + mix.batched)]
        if mix.reuses:
            earlier = self.finish([rng.choices(b"ABCD,", k=82)], mix, rng)[0].sequence.tokens
            prompts = [earlier[:end] + new for end, new in zip((None, 80), prompts, strict=False)]
        for generation in self.finish(prompts, mix, rng, mix.cancels):
            assert (generation.result().stats.cached_tokens >= 48) == mix.reuses

    def finish(self, prompts, mix, rng, cancels=False):
        """One that is cancelled shares the others' passes until then."""
        seeds = [rng.randrange(99) for _ in prompts]
        kept = [self.generation(p, mix, seed) for p, seed in zip(prompts, seeds, strict=True)]
        doomed = [self.generation(rng.choices(b"ABCD,", k=9), mix, 1)] * cancels
        last = rng.randrange(3)
        for step, _ in enumerate(self.engine.run(doomed + kept)):
            if doomed and step == last:
                doomed[0].sequence.cancel()
        for prompt, seed, generation in zip(prompts, seeds, kept, strict=True):
            self.runs.append((prompt, mix, seed, generation.sequence.tokens))
            self.accepted += generation.result().stats.accepted_tokens
        return kept

    def agreement(self, plain):
        """The share of tokens that a plain pass over the text before them would draw too."""
        same = []
        for prompt, mix, seed, tokens in self.runs:
            sequence = self.generation(prompt, mix, seed).sequence
            for end, row in enumerate(plain.logits(tokens[:-1])[len(prompt) - 1 :], len(prompt)):
                for process in sequence.request.processors:
                    process(row, tokens[len(prompt) : end])
                same.append(draw_token(row, sequence.sampler.draw(tokens[:end])) == tokens[end])
        return sum(same) / len(same)


def cross(path, draft, device, tier, source, allocated, rounds=1):
    drafting = {
        "none": {"spec": "off"},
        "lookup": {"spec": "lookup", "draft_nodes": 6},
        "model": {"draft_model": draft, "draft_nodes": 6, "draft_k": 3},
        "head": {"spec": "mtp", "draft_nodes": 6, "draft_k": 3},
    }
    rng = random.Random(f"{path.name} {tier} {source}")
    case = Case(path, device, tier, **drafting[source])
    with closing(case.engine):
        for mix in (mix for _ in range(rounds) for mix in mixes(rng)):
            case.run(mix, rng)
        budget, used = case.engine.plan.placement.budget, allocated()
        assert used[Tier.RAM] + used[Tier.VRAM] > 0
        assert used[Tier.RAM] <= budget.ram and used[Tier.VRAM] <= (budget.vram or 0)
        assert case.engine.loop.stats().held_pages == 0
    assert (case.accepted > 0) == (source != "none")
    options = Options(device=device, ctx_size=CONTEXT, threads=1, spec="off")
    with Model(Source(path).start(options), silent) as plain:
        return case.agreement(plain)


def cpu_cases():
    """Every two of a family, a source and a tier meet in the half that is not marked slow."""
    for (family, source), tier in product(SOURCES, (Tier.RAM, Tier.DISK)):
        turn = list(FAMILIES).index(family) + (source in ("lookup", "head")) + (tier == Tier.DISK)
        yield pytest.param(family, source, tier, marks=[pytest.mark.slow] * (turn % 2))


@pytest.mark.parametrize(("family", "source", "tier"), list(cpu_cases()))
def test_on_the_cpu_every_token_is_the_plain_one(files, allocated, family, source, tier):
    target, draft = (files(family, layers, narrow=True) for layers in (4, 3))
    assert cross(target, draft, "cpu", tier, source, allocated) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("tier", list(Tier))
@pytest.mark.parametrize(("family", "source"), SOURCES)
def test_on_a_gpu_the_tokens_are_within_the_tolerance(
    files, allocated, family, source, tier, monkeypatch
):
    # What counts as the context depends on whether other processes, such as tests, use the card.
    # The budget that was found must mean the same at the load.
    memory = Driver.memory
    monkeypatch.setattr(Driver, "memory", lambda self: replace(memory(self), context=1 << 29))
    # While one is open, the many plans and loads do not each make a context.
    with closing(Target("gpu").open()):
        agreement = cross(files(family, 4), files(family, 3), "cuda", tier, source, allocated, 6)
    print(f"{family}, {source}, {tier.name}: {agreement:.1%} of tokens agree")
    assert agreement >= 0.96


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
@pytest.mark.parametrize("side_file", [False, True])
def test_a_good_head_gives_many_tokens_a_pass(tmp_path, cache_home, family, side_file, device):
    if device == "cuda":
        Target("gpu").open().close()
    path = write_guessable(tmp_path / "m.gguf", family=family, head="absent" if side_file else True)
    side = write_guessable(tmp_path / "mtp-m.gguf", family=family, head="side")
    options = Options(device=device, ctx_size=256, threads=1, draft_k=3, draft_nodes=3)
    results = []
    for drafting in (
        {"spec": "off"},
        {"spec": "lookup"},
        {"draft_model": side if side_file else None},
    ):
        with Source(path).load(replace(options, **drafting)) as model:
            results.append(model.generate("HELLO", max_tokens=200, temperature=0))
    plain, looked_up, guessed = results
    stats = guessed.stats
    print(f"{stats.decode_tokens / stats.decode_passes:.2f} tokens a pass")
    assert guessed.tokens == looked_up.tokens == plain.tokens
    assert looked_up.stats.decode_tokens < 1.5 * looked_up.stats.decode_passes
    assert stats.decode_tokens >= 2.5 * stats.decode_passes
    assert stats.accepted_tokens < stats.drafted_tokens
