import tracemalloc

import pytest

from ntransformer.errors import Error
from ntransformer.text import sandbox
from tests.text.chats import user
from tests.text.test_template import render

DOUBLING = "{% set n = namespace(x=START) %}{% for i in range(60) %}{% set n.x = STEP %}{% endfor %}{{ n.x }}"  # noqa: E501


def doubling(step, start="'ab'"):
    return DOUBLING.replace("START", start).replace("STEP", step)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in range(99999) %}{{ messages[0].content * 9999 }}{% endfor %}",
        "{{ 'a' * 10**10 }}",
        "{{ 10**10 * [1] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ 'a' | center(10**10) }}",
        "{{ 'a\\nb' | indent(10**10) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ '%*s' % (10**10, 'a') }}",
        "{{ '%9999999999s' | format('a') }}",
        "{{ '{:9999999999}'.format('a') }}",
        "{{ '{:{}}'.format('a', 10**10) }}",
        "{{ [[1]] | tojson(indent=10**10) }}",
        "{{ [1] | batch(10**10, 0) | list }}",
        "{{ range(99999) | join('a' * 99999) }}",
        "{{ ('a' * 99999).join(range(99999) | map('string')) }}",
        "{{ ('a' * 99999).replace('a', 'a' * 99999) }}",
        "{{ ('a' * 99999) | replace('a', 'a' * 99999) }}",
        doubling("n.x ~ n.x"),
        doubling("n.x + n.x"),
        doubling("n.x * n.x", "3"),
        doubling("[n.x, n.x]"),
        doubling("dict(a=n.x, b=n.x)"),
        pytest.param("{{ 1 }}" * 50_000, id="a long source"),
    ],
)
def test_a_template_that_runs_away_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    tracemalloc.start()
    try:
        with pytest.raises(Error, match="the limit of"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'other' %}"]
)
def test_a_template_reaches_nothing_outside_itself(source):
    with pytest.raises(Error, match="cannot render"):
        render(source)


def test_the_guards_change_no_result():
    source = (
        "{% for a, b in [(1, 2), (3, 4)] if a %}{{ a ~ none ~ nothing ~ b }}/{{ loop.length }}"
        "{{ loop.last }} {% endfor %}{{ '%s-%02d' % ('a', 2 ** 3) }} {{ '{}!'.format([1] * 2) }} "
        "{{ ','.join(['a', 'b'] | map('upper')) }} {{ nothing | join }}{{ 'ab' | reverse }}"
    )
    assert render(source) == "1None2/2False 3None4/2True a-08 [1, 1]! A,B ba"


def test_a_long_chat_is_well_within_the_limits():
    source = "{% for m in messages %}{{ '<' + m.content.replace('a', 'b') | trim }}{% endfor %}"
    assert len(render(source, [user("a" * 2000)] * 2000)) == 2001 * 2000
