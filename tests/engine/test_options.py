import math

import pytest

from ntransformer.errors import InputError
from ntransformer.options.loading import Options, parse_rate, parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        *((text, 23 << 30) for text in ("23GiB", "23g", "23G", "23 gib", "23Gi", " 23.GiB ")),
        ("500 MB", 500_000_000),
        ("23GB", 23_000_000_000),
        ("1.5k", 1536),
        (".5TiB", 1 << 39),
        ("768MiB", 768 << 20),
        ("12B", 12),
        ("80%", 800),
        ("12.5 %", 125),
        ("100%", 1000),
        ("0g", 0),
        (4096, 4096),
    ],
)
def test_sizes(size, expected):
    assert parse_size(size, "--ram", whole=1000) == expected


@pytest.mark.parametrize(
    "size",
    [
        "",
        "23",
        "GiB",
        "-1g",
        "1e3g",
        "1,5g",
        "2 3g",
        "23x",
        "23GiBs",
        "101%",
        "nan",
        "9" * 400 + "g",
        -1,
        1.5,
        True,
        b"1g",
    ],
)
@pytest.mark.parametrize("name", ["vram", "ram"])
def test_a_bad_size_names_its_flag_and_a_good_one(name, size):
    with pytest.raises(InputError, match=f"--{name} .* like 23GiB"):
        Options(**{name: size})


@pytest.mark.parametrize("rate", ["6.5GB/s", "6.5 GB", "6500MB/s", 6.5e9])
def test_rates(rate):
    assert parse_rate(rate, "--link") == 6.5e9


@pytest.mark.parametrize("rate", ["fast", "6.5", "0GB/s", "50%", "/s", 0, -1.0, math.nan])
def test_bad_rates(rate):
    with pytest.raises(InputError, match=r"--link .* like 6\.5GB/s"):
        parse_rate(rate, "--link")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("device", ["gpu", "cuda:", "cuda:-1", "cpu\n", None, 0]),
        ("cpu_assist", ["yes", True, None]),
        ("kv_type", ["q4_0", []]),
        ("io", ["mmap"]),
        ("ctx_size", [0, -1, 1.0, "512", True]),
        ("threads", [0, 10**6]),
        ("parallel", [0, 10**6, None]),
    ],
)
def test_a_bad_option_names_its_flag(name, values):
    for value in values:
        with pytest.raises(InputError, match="--" + name.replace("_", "-")):
            Options(**{name: value})


def test_the_context_is_at_most_the_models():
    assert [Options().context(trained) for trained in (2048, 131072)] == [2048, 131072]
    assert [Options(ctx_size=9000).context(trained) for trained in (2048, 131072)] == [2048, 9000]
