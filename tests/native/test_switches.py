"""setup.py's choices, seen through a stand-in for CMake that records its calls and cannot build CUDA."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-ins are shell scripts")
CMAKE = """#!/bin/sh
echo "cmake $*"
case "$*" in *CALKIT_CUDA=ON*) echo "unsupported GNU version" >&2; exit 1;; esac
"""


@pytest.fixture
def build(tmp_path):
    def run(nvcc=True, **switches):
        for name in ["cmake", "nvcc"] if nvcc else ["cmake"]:
            (tmp_path / name).write_text(CMAKE)
            (tmp_path / name).chmod(0o755)
        command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
        environment = {"PATH": str(tmp_path), "CUDA_HOME": str(tmp_path), **switches}
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return run


def test_a_failed_automatic_cuda_build_goes_on_for_the_cpu(build):
    done = build(CALKIT_CUDA_ARCHS="80,90")
    assert done.returncode == 0
    assert done.stdout.index("-DCALKIT_CUDA_ARCHS=80,90") < done.stdout.index("-DCALKIT_CUDA=OFF")
    assert "cmake --build" in done.stdout


@pytest.mark.parametrize("options", [{"nvcc": False}, {"CALKIT_BUILD_CUDA": "0"}])
def test_cuda_is_left_out(build, options):
    done = build(**options)
    assert "-DCALKIT_CUDA=OFF" in done.stdout
    assert "-DCALKIT_CUDA=ON" not in done.stdout


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"CALKIT_BUILD_CUDA": "1"}, "unsupported GNU version"),
        ({"CALKIT_BUILD_CUDA": "1", "nvcc": False}, "nvcc was not found"),
        ({"CALKIT_BUILD_CUDA": "1", "CALKIT_BUILD_NATIVE": "0"}, "needs the native extension"),
        ({"CALKIT_BUILD_CUDA": "yes"}, "must be auto, 0 or 1"),
    ],
)
def test_a_forced_build_that_fails_says_why(build, options, reason):
    done = build(**options)
    assert done.returncode != 0
    assert reason in done.stderr
