"""The real command: killed, on a Ray cluster that loses a node, and on many rows."""

import ctypes
import json
import os
import random
import re
import tempfile
import time
from pathlib import Path

import pytest

from ntransformer.jobs.cluster import import_ray, without_dashboard
from tests.jobs.test_batch import answers, prompts, records
from tests.jobs.test_formats import saved, table
from tests.server.live import until

pytestmark = pytest.mark.load


@pytest.fixture
def job(path, tmp_path):
    def arguments(output, rows, *more, **fields):
        (source := tmp_path / f"{rows}.jsonl").write_text(prompts(rows, **fields))
        flags = ("-m", path, "--device", "cpu", "--threads", 1, "-q")
        return "batch", source, "-o", tmp_path / output, *flags, *more

    return arguments


@pytest.fixture
def ray(monkeypatch):
    """A cluster's sockets need a short path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield import_ray(local=True)


def size(path):
    return path.stat().st_size if path.exists() else 0


def test_twenty_kills_leave_each_row_once(cli, job, tmp_path):
    cli(*job("clean", 3000))
    output, chance, whole = tmp_path / "killed", random.Random(0), size(tmp_path / "clean")
    for kill in range(20):
        before = size(output)
        with cli.start(*job("killed", 3000, "--parallel", 4)) as process:
            if kill % 5 == 4:
                time.sleep(chance.random() / 2)
            else:
                goal = before + chance.randrange(1, whole // 60)
                until(lambda: size(output) >= goal)  # noqa: B023
            assert process.poll() is None
            process.kill()
        if kill % 3 == 0:
            # A kill seldom lands inside a write, so some are made to.
            os.truncate(output, max(0, size(output) - chance.randrange(400)))
    assert 0 < size(output) < whole
    cli(*job("killed", 3000))
    assert answers(output) == answers(tmp_path / "clean")


@pytest.mark.parametrize(
    ("name", "ending", "order"),
    [("in.csv", "csv", ["--ordered"]), ("in.txt", "jsonl", ["--ordered"]), ("in.csv", "csv", [])],
)
def test_kills_leave_each_row_once_in_any_format(cli, path, tmp_path, name, ending, order):
    rows, chance = 600, random.Random(0)
    cells = [["prompt", "max_tokens"], *([f'"é",\n{n}', 1 + n * 7 % 9] for n in range(rows))]
    lines = "".join(f"é {n}\n" for n in range(rows))
    (source := tmp_path / name).write_text(saved(cells) if name == "in.csv" else lines)
    clean, killed = (tmp_path / f"{each}.{ending}" for each in ("clean", "killed"))
    flags = ("-m", path, "--device", "cpu", "--threads", 1, "-q", "-n", 5, "--parallel", 4, *order)
    cli("batch", source, "-o", clean, *flags)
    for _ in range(3):
        goal = size(killed) + chance.randrange(1, size(clean) // 20)
        with cli.start("batch", source, "-o", killed, *flags) as process:
            until(lambda: size(killed) >= goal)  # noqa: B023
            process.kill()
        os.truncate(killed, max(0, size(killed) - chance.randrange(400)))
    assert 0 < size(killed) < size(clean)
    cli("batch", source, "-o", killed, *flags)
    if ending == "csv":
        found, expected = table(killed), sorted(table(clean), key=lambda row: int(row["row"]))
        assert (found if order else sorted(found, key=lambda row: int(row["row"]))) == expected
        assert [int(row["row"]) for row in expected] == list(range(1, rows + 1))
    else:
        assert answers(killed) == answers(clean)
        assert list(records(killed)) == [f"row-{n + 1}" for n in range(rows)]


@pytest.fixture
def steady_memory(monkeypatch):
    """Huge pages and malloc's sliding threshold each move a child's peak by 2 MiB, by chance."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(128 << 10))
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    prctl(set_thp_disable, 1, 0, 0, 0)
    yield
    prctl(set_thp_disable, 0, 0, 0, 0)


def test_memory_is_flat_from_1000_rows_to_10000(cli, job, tmp_path, steady_memory):
    def peak_mib(rows):
        peak = 0
        with cli.start(*job(f"out{rows}", rows, max_tokens=2, padding="x" * 2000)) as process:
            status = Path(f"/proc/{process.pid}/status")
            while process.poll() is None:
                if found := re.search(r"VmHWM:\s*(\d+)", status.read_text()):
                    peak = int(found[1]) / 1024
                time.sleep(0.05)
        assert process.returncode == 0 and len(records(tmp_path / f"out{rows}")) == rows
        return peak

    # The first run on a machine measures it, in buffers that would hide a leak.
    cli(*job("first", 1))
    few, many = peak_mib(1000), peak_mib(10_000)
    print(f"{few:.1f} MiB for 1,000 rows, {many:.1f} for 10,000")
    assert many - few < 2


def test_ray_local_gives_the_same_answers(ray, cli, job, tmp_path):
    cli(*job("plain", 40))
    _, lines = cli(*job("ray", 40, "--ray", "local"), timeout=400)
    assert answers(tmp_path / "ray") == answers(tmp_path / "plain") and not lines


def test_a_cluster_that_loses_a_node_answers_each_row_once(ray, cli, job, tmp_path):
    from ray.cluster_utils import Cluster

    rows, node = 1500, {"num_cpus": 1, "object_store_memory": 80 << 20}
    cli(*job("plain", rows, max_tokens=24))
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    with without_dashboard():
        head = node | {"include_dashboard": False, "_system_config": quick}
        cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        worker = cluster.add_node(**node)
        arguments = job("ray", rows, "--ray", cluster.address, "--json", max_tokens=24)
        with cli.start(*arguments) as process:
            try:
                until(lambda: size(tmp_path / "ray") > size(tmp_path / "plain") / 4, 400)
                cluster.remove_node(worker, allow_graceful=False)
                out, err = process.communicate(timeout=400)
            finally:
                process.kill()
    finally:
        cluster.shutdown()
    assert process.returncode == 0 and json.loads(out)["rows"] == rows, err
    assert b"Its rows go to the others" in err
    assert answers(tmp_path / "ray") == answers(tmp_path / "plain")
