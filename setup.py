"""Lists the packages and builds csrc/ with CMake and ninja."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).parent.resolve()
NATIVE = os.environ.get("CALKIT_BUILD_NATIVE", "auto")


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        configure = [
            *("cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT / "csrc"), "-B", self.build_temp),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={target.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", self.build_temp], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"calkit's native extension did not build: {error}") from error


# Without a compiler the install goes on, and the portable back end serves.
native = Extension("calkit._native", sources=[], optional=NATIVE == "auto")
plugins = ["calkit_plugins", *(f"calkit_plugins.{name}" for name in find_packages("plugins"))]
setup(
    packages=find_packages(include=["calkit", "calkit.*"]) + plugins,
    package_dir={"calkit": "calkit", "calkit_plugins": "plugins"},
    ext_modules=[] if NATIVE == "0" else [native],
    cmdclass={"build_ext": CMakeBuild},
)
