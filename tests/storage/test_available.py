import os

import pytest

from ntransformer.storage.available import free_ram, total_ram, usable_cores

GIB = 1 << 30
MEMINFO = {
    "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {40 << 20} kB\nHugePages_Free: 0"
}


def v2(limit, used, cache=0, at="a/b"):
    stat = f"anon 1\nshmem {GIB}\nactive_file {cache // 4}\ninactive_file {cache - cache // 4}"
    files = {"memory.max": limit, "memory.current": used, "memory.stat": stat}
    return {"proc/self/cgroup": "0::/a/b"} | {
        f"sys/fs/cgroup/{at}/{k}": v for k, v in files.items()
    }


def v1(limit, used, cache=0, at="docker/x"):
    stat = f"inactive_file 0\ntotal_active_file 0\ntotal_inactive_file {cache}"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    groups = {"proc/self/cgroup": "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n1:name=systemd:/"}
    return groups | {f"sys/fs/cgroup/memory/{at}/{k}": v for k, v in files.items()}


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "total", "free"),
    [
        pytest.param({}, 64, 40, id="no cgroup"),
        pytest.param(v2("max", GIB), 64, 40, id="v2 unlimited"),
        pytest.param(v2(100 * GIB, GIB), 64, 40, id="v2 above the machine"),
        pytest.param(v2(4 * GIB, GIB), 4, 3, id="v2 low"),
        pytest.param(v2(4 * GIB, 4 * GIB, 3 * GIB), 4, 3, id="v2 full of cache"),
        pytest.param(v2(4 * GIB, 5 * GIB), 4, 0, id="v2 overdrawn"),
        pytest.param(v2(4 * GIB, GIB) | v2(8 * GIB, 7 * GIB, at="a"), 4, 1, id="v2 busy parent"),
        pytest.param(
            v2("max", GIB) | {"sys/fs/cgroup/a/b/memory.high": 4 * GIB}, 4, 3, id="v2 throttled"
        ),
        pytest.param(v1(2**63 - 4096, GIB), 64, 40, id="v1 unlimited"),
        pytest.param(v1(4 * GIB, GIB), 4, 3, id="v1 low"),
        pytest.param(v1(4 * GIB, 4 * GIB, 2 * GIB), 4, 2, id="v1 full of cache"),
        pytest.param(v1(4 * GIB, GIB, at="."), 4, 3, id="v1 mounted at the group"),
    ],
)
def test_ram_is_the_tightest_limit(tmp_path, files, total, free):
    root = tree(tmp_path, MEMINFO | files)
    assert (total_ram(root), free_ram(root)) == (total * GIB, free * GIB)


def test_without_proc_the_system_is_asked(tmp_path):
    assert total_ram(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def v1_quota(quota):
    folder = "sys/fs/cgroup/cpu,cpuacct/docker/x/"
    return v1(GIB, 0) | {folder + "cpu.cfs_quota_us": quota, folder + "cpu.cfs_period_us": 100000}


def v2_quota(quota):
    return v2(GIB, 0) | {"sys/fs/cgroup/a/cpu.max": f"{quota} 100000"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 4),
        (v2_quota("max"), 4),
        (v2_quota(250000), 2),
        (v2_quota(50000), 1),
        (v1_quota(-1), 4),
        (v1_quota(300000), 3),
    ],
)
def test_cores_are_physical_and_within_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    siblings = {path.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    assert usable_cores(tree(tmp_path, siblings | files)) == cores


@pytest.mark.parametrize(
    ("performance", "efficiency", "allowed", "cores"),
    [(8, 16, range(32), 12), (6, 4, range(16), 7), (2, 8, range(12), 4), (8, 8, range(16, 24), 8)],
)
def test_a_cluster_of_efficiency_cores_counts_as_one(
    tmp_path, monkeypatch, performance, efficiency, allowed, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    path, first = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", 2 * performance
    files = {path.format(cpu): f"{cpu & ~1}-{cpu | 1}" for cpu in range(first)}
    files["sys/devices/cpu_atom/cpus"] = f"{first},{first + 1}-{first + efficiency - 1}"
    assert usable_cores(tree(tmp_path, files)) == cores
