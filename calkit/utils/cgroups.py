"""What is left under the memory limits that Docker, Kubernetes, Slurm and systemd set on Linux."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")

# By file system: the files with the limit and the use, and the counts of cache that can be given back.
_VERSIONS = {
    "cgroup2": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_by_cgroup() -> dict[Path, int]:
    """Free bytes in this process's group and each above it. Their other processes count as use."""
    free = {}
    for system, folder in _groups():
        limit, use, cache = _VERSIONS[system]
        with suppress(OSError, ValueError):  # a group without a limit has no such file, or says "max"
            left = int((folder / limit).read_text()) - int((folder / use).read_text())
            counts = dict(line.split() for line in _lines(folder / "memory.stat"))
            free[folder] = left + sum(int(counts.get(name, 0)) for name in cache)
    return free


def _groups() -> Iterator[tuple[str, Path]]:
    own = {}
    for _, controllers, path in (line.split(":", 2) for line in _lines(PROCESS / "cgroup")):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(PROCESS / "mountinfo"):
        mount, _, details = line.partition(" - ")
        (root, place), system = mount.split()[3:5], details.partition(" ")[0]
        if system in own:
            # A container sees only a part of the tree, which starts at `root`.
            below = own[system].relative_to(root) if own[system].is_relative_to(root) else PurePosixPath()
            yield from ((system, Path(place, group)) for group in (below, *below.parents))


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
