"""What a model with experts can and cannot do, and the routing that benchmarks impose on it."""

import pytest

import ntransformer
from ntransformer.engine.loading import Source
from ntransformer.engine.wiring import plan_model
from ntransformer.errors import BudgetError, InputError
from ntransformer.options.loading import Options
from ntransformer.tools.bench import Workload, bench
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.usefixtures("cache_home")

PROMPT, SMALL = [97, 98, 99], {"device": "cpu", "threads": 1, "ctx_size": 64}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    path = tmp_path_factory.mktemp("modes") / "m.gguf"
    return write_tiny(path, family="qwen3moe", layers=3, experts=32, used=2, expert_ffn=96)


def tokens(path, **options):
    with ntransformer.load(path, **SMALL, **options) as model:
        return model.generate(PROMPT, max_tokens=8, temperature=0).tokens


@pytest.mark.parametrize(
    "mode", [{"skip_threshold": 0.9}, {"early_exit": 0.9}, {"requant_q4k": True}], ids=str
)
def test_lossy_modes_are_refused(moe, mode):
    with pytest.raises(InputError, match="do not work on a model with experts"):
        tokens(moe, **mode)


def test_self_speculation_goes_off_with_a_notice(moe, caplog):
    assert tokens(moe, self_spec=True) == tokens(moe, spec="off")
    assert "--self-spec does not work on a model with experts" in caplog.text


def test_it_can_be_a_draft(moe, tmp_path):
    dense = write_tiny(tmp_path / "dense.gguf")
    with ntransformer.load(dense, **SMALL, draft_model=moe, draft_nodes=3) as model:
        result = model.generate(PROMPT, max_tokens=8, temperature=0)
    assert result.stats.drafted_tokens and result.tokens == tokens(dense, spec="off")


def test_a_cap_on_layers_keeps_the_text(moe):
    expected = tokens(moe)
    with Source(moe).load(Options(max_ram_layers=1, **SMALL)) as model:
        assert model.plan.disk_bytes
        assert model.generate(PROMPT, max_tokens=8, temperature=0).tokens == expected


def budget_for_a_quarter(path):
    for ram in range(1 << 18, 1 << 28, 1 << 16):
        try:
            plan = plan_model(Source(path).file, Options(ram=ram, spec="off", **SMALL))
        except BudgetError:
            continue
        (pool,) = plan.placement.experts
        if pool.ram >= pool.count / 4:
            return ram, pool.ram / pool.count
    raise AssertionError("no budget holds a quarter of the experts")


def test_bench_reports_the_hits_of_the_routing_that_it_imposes(moe):
    ram, cached = budget_for_a_quarter(moe)
    hits = {}
    for routing in ("uniform", "local"):
        workload = Workload(prompt_tokens=(0,), new_tokens=58, repeat=3, routing=routing)
        (timing,) = bench(Source(moe), Options(ram=ram, **SMALL), workload).timings
        hits[routing] = timing.experts.ram
        assert timing.experts.ram + timing.experts.disk == pytest.approx(1)
    assert hits["uniform"] == pytest.approx(cached, abs=0.08)
    assert hits["local"] > hits["uniform"] + 0.05
