"""A draft that could not win back its memory is left out. The rates are made up."""

import pytest

from ntransformer.engine import wiring
from ntransformer.errors import BudgetError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware.machine import Machine
from ntransformer.options.loading import Options
from ntransformer.planning import draft_worth, planner
from ntransformer.planning.rates import Rates
from tests.engine.test_drafts import streaming
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.usefixtures("cache_home")

SMALL = {"device": "cpu", "ctx_size": 48, "threads": 2}


@pytest.fixture(autouse=True)
def judged_beside_a_slow_disk(monkeypatch, every_draft_is_loaded):
    monkeypatch.setattr(planner, "objection", draft_worth.objection)
    rates = Rates(disk=1e8, ram=2e10, cpu=1e10, cpu_many=2e9)
    monkeypatch.setattr(Machine, "rates", lambda *_, **__: rates)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worth")
    sizes = {"target": {"layers": 12}, "draft": {"layers": 1, "tied": True}}
    return [open_model(write_tiny(folder / f"{name}.gguf", **how)) for name, how in sizes.items()]


def test_a_draft_is_kept_beside_a_model_that_streams_anyway(models):
    target, draft = models
    plan = wiring.plan_model(target, streaming(target, 0.4, "cpu", draft), draft_file=draft)
    assert plan.draft and plan.disk_bytes and not plan.why_no_draft


def test_a_draft_does_not_push_a_model_that_fits_to_the_disk(models, caplog):
    target, draft = models
    ram = streaming(target, 1.06).ram
    runner = wiring.start(target, Options(ram=ram, **SMALL), draft_file=draft)
    runner.close()
    assert runner.draft is None and not runner.plan.disk_bytes
    assert "--draft-model is off" in caplog.text
    insisting = Options(ram=ram, draft_nodes=4, **SMALL)
    assert wiring.plan_model(target, insisting, draft_file=draft).draft


@pytest.mark.parametrize("mode", ["self_spec", "requant_q4k"])
def test_the_smallest_budget_that_is_named_works(models, mode):
    with pytest.raises(BudgetError) as refusal:
        wiring.start(models[0], Options(ram=1 << 10, **{mode: True}, **SMALL))
    named = str(refusal.value).partition("--ram ")[2].partition(".")[0]
    runner = wiring.start(models[0], Options(ram=named, **{mode: True}, **SMALL))
    runner.close()
    assert runner.plan.disk_bytes
