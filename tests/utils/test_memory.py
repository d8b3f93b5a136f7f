import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import calkit
from calkit.utils import cgroups, memory

GB, CPU = 10**9, torch.device("cpu")
V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
V2 = ("memory.max", "memory.current", "inactive_file")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """100 GB are free. `groups` gives each cgroup its limit, use and cache, in GB."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)

    def set_up(files, own, groups, root="/"):
        system, line = ("cgroup", "3:cpu:/other\n4:memory:{}\n0::/") if files is V1 else ("cgroup2", "0::{}")
        (tmp_path / "cgroup").write_text(line.format(own))
        mounts = [
            "1 0 8:1 / / rw - ext4 /dev/a rw",
            f"2 1 0:2 {root} {tmp_path}/fs rw shared:4 - {system} none rw",
        ]
        (tmp_path / "mountinfo").write_text("\n".join(mounts))
        for name, (limit, use, cache) in groups.items():
            (folder := tmp_path / "fs" / name).mkdir(parents=True, exist_ok=True)
            (folder / files[0]).write_text(
                f"{limit * GB if limit else 'max' if files is V2 else 2**63 - 4096}\n"
            )
            (folder / files[1]).write_text(f"{use * GB}\n")
            (folder / "memory.stat").write_text(f"anon 1\n{files[2]} {cache * GB}\n")

    return set_up


@pytest.mark.parametrize("files", [V1, V2])
@pytest.mark.parametrize(
    ("groups", "free"),
    [
        ({"slurm/job/step": (8, 3, 0)}, 5),
        ({"slurm/job/step": (None, 1, 0), "slurm/job": (8, 7, 0), "slurm": (64, 10, 0)}, 1),
        ({"slurm/job": (8, 8, 6)}, 6),
        ({"slurm/job": (8, 9, 0)}, 0),
        ({"slurm/other": (1, 0, 0), "slurm": (None, 50, 0)}, 100),
    ],
    ids=["own group", "siblings under a parent's limit", "cache", "over the limit", "another job's limit"],
)
def test_the_tightest_cgroup_decides(machine, files, groups, free):
    machine(files, "/slurm/job/step", groups)
    assert memory.available_bytes(CPU) == free * GB


@pytest.mark.parametrize("files", [V1, V2])
@pytest.mark.parametrize(("own", "free"), [("/docker/abc", 7), ("/docker/abc/inner", 2)])
def test_a_container_sees_only_its_part_of_the_tree(machine, files, own, free):
    machine(files, own, {".": (8, 1, 0), "inner": (3, 1, 0)}, root="/docker/abc")
    assert memory.available_bytes(CPU) == free * GB


def test_without_cgroups_the_machine_decides(machine):
    memory.require_memory(100 * GB, CPU, "Applying gets")
    with pytest.raises(calkit.InputError, match=r"Applying gets needs about 101.0 GB .* 100.0 GB is free"):
        memory.require_memory(101 * GB, CPU, "Applying gets")


def test_a_limit_on_the_address_space_counts(machine, monkeypatch):
    limit = psutil.Process().memory_info().vms + 2 * GB
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (limit, limit), raising=False)
    memory.require_memory(GB, CPU, "Fitting")
    with pytest.raises(calkit.InputError, match=r"2.0 GB is free"):
        memory.require_memory(3 * GB, CPU, "Fitting")


@pytest.fixture
def sibling(machine, tmp_path):
    """A live process, in whose name 60 GB are claimed."""
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        with memory.sharing_memory(tmp_path):
            memory.require_memory(60 * GB, CPU, "Fitting")
            (claim,) = tmp_path.rglob(f"{os.getpid()}.json")
            claim.rename(claim.with_stem(str(process.pid)))
        yield process
        process.kill()


@pytest.mark.parametrize("taken", [0, 30, 60])
def test_a_siblings_claim_counts_once_however_much_it_has_taken(sibling, tmp_path, monkeypatch, taken):
    monkeypatch.setattr(memory, "available_bytes", lambda _: (100 - taken) * GB)
    with memory.sharing_memory(tmp_path):
        for _ in ("fitting", "applying"):
            memory.require_memory(40 * GB, CPU, "Fitting")
        with pytest.raises(calkit.InputError, match=r"40.0 GB is free.* workers"):
            memory.require_memory(41 * GB, CPU, "Fitting")


def test_a_claim_ends_with_its_job_or_its_process(sibling, tmp_path):
    sibling.kill()
    sibling.wait()
    with memory.sharing_memory(tmp_path):
        memory.require_memory(100 * GB, CPU, "Fitting")
    assert not list(tmp_path.rglob(f"{os.getpid()}.json"))
