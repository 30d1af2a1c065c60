"""Threads and memory follow the affinity mask and a container's limits. The containers are files in a folder."""

import os
import subprocess
import sys

import pytest

from forecheck import machine
from support.commands import FORECHECK
from support.models import SMALL

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="affinity and control groups are Linux's")


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)))

    def write(groups, **files):
        for name, content in {"proc/self/cgroup": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content + "\n")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("own", "parent", "threads"),
    [("max", "max", 8), ("150000", "max", 1), ("50000", "max", 1), ("max", "300000", 3), ("2000000", "max", 8)],
)
def test_version_2_quotas(system, own, parent, threads):
    files = {"sys/fs/cgroup/pod/box/cpu.max": f"{own} 100000", "sys/fs/cgroup/pod/cpu.max": f"{parent} 100000"}
    assert machine.default_threads(system("0::/pod/box", **files)) == threads


@pytest.mark.parametrize(("quota", "threads"), [("-1", 8), ("250000", 2)])
def test_version_1_quotas_where_the_group_is_mounted_as_the_root(system, quota, threads):
    folder = "sys/fs/cgroup/cpu,cpuacct"
    files = {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}
    assert machine.default_threads(system("4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc", **files)) == threads


def test_hardware_threads_of_one_core_count_once(system):
    files = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    assert machine.default_threads(system("0::/", **files)) == 4


@pytest.mark.parametrize(
    ("capacities", "threads"), [([1024] * 2 + [380] * 6, 2), ([1024] * 2 + [700] * 4 + [250] * 2, 6)]
)
def test_very_slow_cores_are_left_out(system, capacities, threads):
    files = {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": str(each) for n, each in enumerate(capacities)}
    assert machine.default_threads(system("0::/", **files)) == threads


def test_cores_outside_the_last_cache_are_left_out(system):
    files = {f"sys/devices/system/cpu/cpu{n}/cache/index3/size": "24576K" for n in range(6)}
    assert machine.default_threads(system("0::/", **files)) == 6


def test_only_the_nodes_of_allowed_cores_count(system):
    files = {f"sys/devices/system/cpu/cpu{n}/node{n // 4}/cpulist": "" for n in range(16)}
    assert machine.numa_nodes(system("0::/", **files)) == [0, 1]


def test_a_memory_limit(system):
    files = {"sys/fs/cgroup/memory.max": "9000", "sys/fs/cgroup/memory.stat": "anon 2000\nfile 6000"}
    assert machine.available_memory(system("0::/", **files)) == 7000


def test_real_affinity(tiny):
    program = (
        "import os, sys, forecheck; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "print(forecheck.Engine(sys.argv[1], None).info.threads, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny]) == b"1 False\n"


def run_under_ulimit(flag, megabytes, *command):
    """Runs a command under `ulimit`, without BLAS's threads, whose stacks would make the limits machine-dependent."""
    script = f'ulimit {flag} {1000 * megabytes} && OPENBLAS_NUM_THREADS=1 exec "$@"'
    return subprocess.run(["bash", "-c", script, "bash", *command], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("flag", "megabytes", "status"), [("-v", 120, 2), ("-v", 280, 2), ("-v", 380, 2), ("-d", 250, 2), ("-v", 2000, 0)]
)
def test_the_command_under_a_limit_on_address_space(real_engine, flag, megabytes, status):
    done = run_under_ulimit(
        flag, megabytes, FORECHECK, "generate", "-m", SMALL, "--threads", "1", "--max-tokens", "2", "hi"
    )
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    assert ("ulimit" in done.stderr) == bool(status)


def test_the_library_under_a_limit_on_address_space(real_engine):
    program = "import sys, forecheck; print(forecheck.Engine(sys.argv[1], None, threads=1).status.cache_budget_bytes)"
    refused, loaded = (
        run_under_ulimit("-v", megabytes, sys.executable, "-c", program, SMALL) for megabytes in (380, 1000)
    )
    assert refused.stderr.splitlines()[-1].startswith("forecheck.errors.ModelError: The model does not fit")
    assert 0 < int(loaded.stdout) < 250e6
