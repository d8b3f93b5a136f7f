"""One build holds the CPU kernels under sanitizers, and the CUDA kernels both from nvcc and emulated."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]
NVCC = shutil.which("nvcc")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"),
]
needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs nvcc")


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "sanitised"
    options = {
        "CALKIT_SANITIZE": "ON",
        "CALKIT_EMULATE_CUDA": "ON",
        "CALKIT_CUDA": "ON" if NVCC else "OFF",
        "CALKIT_CUDA_ARCHS": "90",
        "CMAKE_CXX_COMPILER": "g++",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "log").exists():
            definitions = [f"-D{name}={value}" for name, value in options.items()]
            run("cmake", "-G", "Ninja", "-S", ROOT / "csrc", "-B", folder, *definitions)
            (folder / "log").write_text(run("cmake", "--build", folder))
    return folder


def run_python(build, code):
    """Runs `code` with the sanitised extension in place of the installed one."""
    libraries = [run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    # Fresh memory reads as NaN, so an output that a kernel leaves unwritten fails its comparison.
    asan = f"detect_leaks=0:malloc_context_size=0:malloc_fill_byte=255:max_malloc_fill_size={2**30}"
    environment = os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": asan}
    prelude = f"import calkit; calkit.__path__.insert(0, {str(build)!r})\n"
    prelude += "from calkit.ops.backend import extension\n"
    return run(sys.executable, "-c", prelude + code, env=environment, cwd=ROOT)


def test_cpu_and_emulated_cuda_kernels_pass_the_ops_tests_under_sanitizers(build):
    """The twin tests try every instruction set; the other tests get the emulation."""
    arguments = ["tests/ops", "-q", "-x", "-m", "not gpu and not slow", "--capture=sys", "-pno:cacheprovider"]
    code = f"extension.use('emulated'); import pytest; raise SystemExit(pytest.main({arguments}))"
    assert " passed" in run_python(build, code)


@needs_nvcc
def test_cuda_kernels_link_and_load_without_a_gpu(build):
    assert run_python(build, "print(extension.module.cuda_built)").strip() == "True"


@needs_nvcc
def test_no_cuda_kernel_spills_registers(build):
    log = (build / "log").read_text()
    usage = re.findall(r"Function properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill", log)
    assert len(usage) == log.count("Compiling entry function") > 20
    assert [name for name, stack, spilled in usage if int(stack) or int(spilled)] == []


def test_the_emulation_exposes_a_missing_barrier_and_a_divergent_shuffle(tmp_path):
    shim, program = ROOT / "csrc" / "emulation", tmp_path / "faulty"
    sources = Path(__file__).with_name("faulty_kernels.cpp"), shim / "warp.cpp"
    run("g++", "-std=c++20", "-fcf-protection=none", "-I", shim, *sources, "-o", program)
    assert run(program).split() == ["wrong", "right", "refused", "right"]
