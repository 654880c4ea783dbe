"""Which tree the planner offers, on machines whose rates are made up."""

from dataclasses import replace

import pytest

from ntransformer.options.loading import Options
from ntransformer.planning.planner import plan
from ntransformer.planning.rounds import best_round, round_of, rounds
from tests.planning.models import GAMING_PC, described, hardware, with_draft_model


def drafted(link, **options):
    programs = with_draft_model(described("llama-70b"), "llama-1b")
    return plan(programs, hardware(rates=replace(GAMING_PC, link=link)), Options(**options))


def test_beside_a_slow_link_a_small_tree_on_the_cpu_is_best():
    planned = drafted(6.5e9)
    best, largest = best_round(planned), round_of(planned, 256)
    assert 3 <= best.nodes <= 16 and planned.offloaded_at(1 + best.nodes)
    assert best.seconds < 1.5 < 3 < largest.seconds
    assert best.tok_s > 1.8 * planned.predicted_decode_tok_s and best.tok_s > 1.3 * largest.tok_s


def test_beside_a_fast_link_a_large_tree_is_best_and_its_drafting_is_hidden():
    planned = drafted(50e9)
    best = best_round(planned)
    assert best.nodes > 64 and not planned.offloaded_at(1 + best.nodes)
    alone = planned.seconds(1 + best.nodes)
    assert alone <= best.seconds < alone + best.steps * planned.draft_seconds(1)


def test_the_tokens_that_are_assumed_are_no_more_than_smollm2_gives():
    planned = drafted(12e9)
    tokens = [each.tokens for each in rounds(planned)]
    assert tokens == sorted(tokens) and tokens[0] == pytest.approx(1.8)
    assert round_of(planned, 64).tokens < 8.3


def test_sizes_that_are_insisted_on_are_priced():
    planned = drafted(6.5e9)
    chain = best_round(planned, nodes=7, depth=7)
    assert chain.seconds == pytest.approx(7 * planned.draft_seconds(1) + planned.seconds(8), 0.02)
    assert best_round(planned, nodes=300).nodes == 300
    assert best_round(planned, depth=2).steps <= 2
    assert best_round(drafted(6.5e9, spec="off")) is None


def test_a_hybrids_trees_fit_its_journal():
    planned = plan(described("qwen35-27b"), hardware(11), Options())
    assert max(each.nodes for each in rounds(planned)) < planned.placement.capacity.journal
