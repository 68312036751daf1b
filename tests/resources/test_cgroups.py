"""Limits, read from copies of what /proc and /sys/fs/cgroup hold under each kind of host."""

import os

import pytest

from packtune.hyperparameters.values import GIB
from packtune.resources.machines import cgroups
from packtune.resources.machines.nodes import this_machine

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """\
22 1 8:1 / / rw - ext4 /dev/sda1 rw
33 25 0:28 {0} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
34 25 0:29 {0} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
35 25 0:30 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
36 25 0:31 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""
V1_GROUPS = "5:cpuset:/\n4:memory:{0}\n3:cpu,cpuacct:{0}\n0::/"
V1_UNLIMITED = 9223372036854771712
# Each: the mounts, this process's groups, and the files. All allow 2.5 CPUs and 2 GiB.
HOSTS = {
    "v2 container": (V2, "0::/", {"cpu.max": "250000 100000", "memory.max": 2 * GIB}),
    "v2 SLURM": (
        V2,
        "0::/slurm.scope/job_7/step_0/task_0",
        {
            "slurm.scope/cpu.max": "125000 50000",
            "slurm.scope/job_7/memory.max": 2 * GIB,
            "slurm.scope/job_7/step_0/memory.max": 3 * GIB,
            "slurm.scope/job_7/step_0/task_0/memory.max": "max",
            "slurm.scope/job_7/step_0/task_0/cpu.max": "max 100000",
            "slurm.scope/job_8/memory.max": GIB,
        },
    ),
    "v1 container": (
        V1.format("/docker/abc"),
        V1_GROUPS.format("/docker/abc"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 2 * GIB,
        },
    ),
    "v1 container in a limited pod": (
        V1.format("/pod/abc"),
        V1_GROUPS.format("/pod/abc/inner"),
        {
            "cpu,cpuacct/inner/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/inner/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"cache 5\nhierarchical_memory_limit {2 * GIB}\ntotal_rss 9",
        },
    ),
    "v1 SLURM": (
        V1.format("/"),
        V1_GROUPS.format("/slurm/job_7/step_0"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": 2 * GIB,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED,
        },
    ),
}


@pytest.fixture
def machine_under(tmp_path, monkeypatch):
    """A host of 8 cores."""
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))

    def machine_under(mounts, groups, files):
        files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
        files |= {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return this_machine()

    return machine_under


@pytest.mark.parametrize("host", HOSTS)
def test_the_tightest_limit_above_this_process_holds(machine_under, host):
    machine = machine_under(*HOSTS[host])
    assert (machine.cpus, machine.memory) == (3, int(0.9 * 2 * GIB))


@pytest.mark.parametrize(
    "files",
    [{}, {"cpu.max": "max 100000", "memory.max": "max"}, {"cpu.max": "", "memory.max/x": 1}],
)
def test_limits_that_are_absent_or_unreadable_limit_nothing(machine_under, files):
    without_proc = this_machine()
    assert without_proc.cpus == 8
    assert machine_under(V2, "0::/", files) == without_proc
