"""Lists the packages and builds csrc/ with CMake and ninja. docs/gpu.md describes the switches."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).parent.resolve()


def switch(name: str) -> str:
    value = os.environ.get(name) or "auto"
    if value not in ("auto", "0", "1"):
        sys.exit(f"{name} must be auto, 0 or 1, but it is {value!r}.")
    return value


def find_nvcc() -> str | None:
    if chosen := os.environ.get("CUDACXX"):
        return shutil.which(chosen)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("nvcc") or shutil.which("nvcc", path=toolkit / "bin")


NATIVE, CUDA = switch("CALKIT_BUILD_NATIVE"), switch("CALKIT_BUILD_CUDA")
NVCC = None if CUDA == "0" else find_nvcc()
if CUDA == "1" and NATIVE == "0":
    sys.exit("CALKIT_BUILD_CUDA=1 needs the native extension, which CALKIT_BUILD_NATIVE=0 switches off.")
if CUDA == "1" and not NVCC:
    sys.exit("CALKIT_BUILD_CUDA=1, but nvcc was not found. Put it on PATH, or set CUDA_HOME or CUDACXX.")


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if NVCC:
            architectures = f"-DCALKIT_CUDA_ARCHS={os.environ.get('CALKIT_CUDA_ARCHS', '')}"
            try:
                return self.cmake(ext, "-DCALKIT_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={NVCC}", architectures)
            except CompileError:
                if CUDA == "1":
                    raise
                self.warn("the build with CUDA failed, so calkit is built for the CPU alone")
        return self.cmake(ext, "-DCALKIT_CUDA=OFF")

    def cmake(self, ext: Extension, *options: str) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        configure = [
            *("cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT / "csrc"), "-B", self.build_temp),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={target.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        try:
            subprocess.run([*configure, *options], check=True)
            subprocess.run(["cmake", "--build", self.build_temp], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"calkit's native extension did not build (see above): {error}") from error


# Without a compiler the install goes on, and the portable back end serves.
native = Extension("calkit._native", sources=[], optional="1" not in (NATIVE, CUDA))
plugins = ["calkit_plugins", *(f"calkit_plugins.{name}" for name in find_packages("plugins"))]
setup(
    packages=find_packages(include=["calkit", "calkit.*"]) + plugins,
    package_dir={"calkit": "calkit", "calkit_plugins": "plugins"},
    ext_modules=[] if NATIVE == "0" else [native],
    cmdclass={"build_ext": CMakeBuild},
)
