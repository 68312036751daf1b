"""Reads the CPU and memory limits of this process's control groups, in versions 1 and 2.

A group is also bound by the groups above it: SLURM limits a job, and runs its tasks further down.
"""

from pathlib import Path, PurePosixPath

ROOT = Path("/")


def cpu_limits() -> list[float]:
    """Each CPU quota that applies, in cores."""
    quotas = []
    for group in _groups("cpu"):
        words = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if all(word.isdecimal() for word in words):  # No quota is "max" or -1.
            quotas.append(int(words[0]) / int(words[1]))
    return quotas


def memory_limits() -> list[int]:
    """Each memory limit that applies, in bytes."""
    limits = []
    for group in _groups("memory"):
        limits += [_read(group / "memory.max"), _read(group / "memory.limit_in_bytes")]
        # In version 1, this includes the limits of groups that a container cannot see.
        statistics = (line.partition(" ") for line in _read(group / "memory.stat").splitlines())
        limits += [value for name, _, value in statistics if name == "hierarchical_memory_limit"]
    return [int(limit) for limit in limits if limit.isdecimal()]


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of those above it, as far as they are mounted."""
    own = {}
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    folders = []
    for line in _read(ROOT / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # A container may have its own group mounted as the top one.
            top, mount_point = mount.split(" ")[3:5]
            below = own[kind].relative_to(top) if own[kind].is_relative_to(top) else PurePosixPath()
            folders += [ROOT / mount_point.lstrip("/") / each for each in (below, *below.parents)]
    return folders


def _read(path: Path) -> str:
    """A file's text, or none if it cannot be read."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
