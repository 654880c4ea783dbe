from hypothesis import given, settings
from hypothesis import strategies as st

from ntransformer.program.batch import PAGE_SIZE, Span


@st.composite
def trees(draw):
    parents = tuple(draw(st.integers(-1, node - 1)) for node in range(draw(st.integers(1, 24))))
    new, chain = draw(st.integers(1, len(parents))), draw(st.integers(0, 50))
    return chain, Span((0,) * new, chain + len(parents) - new, (), parents)


def lineage(parents, node):
    return set() if node < 0 else {node} | lineage(parents, parents[node])


@settings(deadline=None)
@given(trees())
def test_a_node_stands_at_its_depth_and_sees_its_ancestors(case):
    chain, span = case
    nodes = range(len(span.parents))
    lineages = [lineage(span.parents, node) for node in nodes]
    assert span.chain_length == chain
    assert span.positions() == [chain + len(seen) - 1 for seen in lineages[-len(span.tokens) :]]
    walk = span.intervals()
    assert [{j for j in nodes if walk[j][0] <= walk[i][0] < walk[j][1]} for i in nodes] == lineages


def test_a_chain_counts_on_from_its_start_across_pages():
    span = Span((5, 6, 7), PAGE_SIZE - 1, (9, 2))
    assert span.positions() == [PAGE_SIZE - 1, PAGE_SIZE, PAGE_SIZE + 1]
    assert [span.slot(cell) for cell in span.positions()] == [
        10 * PAGE_SIZE - 1,
        2 * PAGE_SIZE,
        2 * PAGE_SIZE + 1,
    ]
    assert span.intervals() == []
