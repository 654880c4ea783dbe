"""The page's files, without a browser."""

import re
from pathlib import Path
from urllib.parse import urljoin

import pytest

from ntransformer.server import page

STATIC = Path(page.__file__).with_name("static")


def test_the_page_names_every_file_that_it_ships_and_no_other(live):
    found, waiting = set(), {"/"}
    while waiting:
        found.add(url := waiting.pop())
        response = live.fetch(url)
        assert response.status == 200, url
        if url.endswith("js"):
            assert response.getheader("Content-Type").startswith("text/javascript")
        if "/vendor/" not in url:
            names = re.findall(r'(?:href=|src=|from |url\()"([^"#]+)"', response.text)
            waiting |= {urljoin(url, name) for name in names if "${" not in name} - found
    shipped = {str(file.relative_to(STATIC)) for file in STATIC.rglob("*.*")} - {"index.html"}
    assert found - {"/"} == {f"/page/{name}" for name in shipped if "LICENSE" not in name}


def test_the_policy_allows_nothing_inline_and_nothing_from_elsewhere(live):
    rules = live.fetch("/").getheader("Content-Security-Policy").split("; ")
    policy = dict(rule.split(" ", 1) for rule in rules)
    assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
    assert {policy[name] for name in policy if name.endswith("-src")} == {"'none'", "'self'"}


@pytest.mark.parametrize("name", ["", "nothing.js", "../__init__.py", "%2e%2e/__init__.py", "%00"])
def test_no_other_file_is_served(live, name):
    assert live.fetch(f"/page/{name}").status == 404


def test_a_file_is_sent_again_only_if_it_has_changed(live):
    headers = {"If-None-Match": live.fetch("/page/main.js").getheader("ETag")}
    assert live.fetch("/page/main.js", headers=headers).status == 304
    assert live.fetch("/page/api.js", headers=headers).status == 200
