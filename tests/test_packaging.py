"""calkit works when it is installed outside the checkout. Dependencies come from the test environment."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"CALKIT_BUILD_CUDA": "0", **variables}
    done = subprocess.run(
        [str(part) for part in command], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture
def source(tmp_path):
    """A repository that holds the working tree's files, and no build products."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path / "source"
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=calkit",
        "-c",
        "user.email=calkit@localhost",
        "commit",
        "-m",
        "All",
        cwd=folder,
    )
    return folder


def installed(requirement, folder, **variables):
    """The `calkit` command of a new environment."""
    venv.create(folder)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    # A path in a .pth file lends its packages but not its own .pth files, so the checkout stays out of reach.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--ignore-installed")
    run(folder / "bin" / "python", "-m", "pip", "install", *options, requirement, **variables)
    where = "import calkit, calkit_plugins; print(calkit.__file__); print(calkit_plugins.__file__)"
    files = run(folder / "bin" / "python", "-c", where, cwd=folder).stdout.splitlines()
    assert all(
        Path(file).is_relative_to(site) and Path(file).with_name("py.typed").exists() for file in files
    )
    return folder / "bin" / "calkit"


def compare(command, folder):
    """The back ends of a small run, and what it wrote to stderr."""
    arguments = ("-c", "ts", "-c", "gets:max_epochs=3", "--runs", "1", "--epochs", "5", "--out", "out")
    done = run(command, "run", "--device", "cpu", *arguments, cwd=folder)
    rows = json.loads((folder / "out" / "results.json").read_text())["rows"]
    assert len(rows) == 3 and list((folder / "out").glob("*.html"))
    return {row["backend"].partition("-")[0] for row in rows}, done.stderr


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert compare(installed(wheel, tmp_path / "env"), tmp_path)[0] == {"native"}


def test_a_git_url_on_a_machine_without_a_compiler(source, tmp_path):
    command = installed(f"git+file://{source}", tmp_path / "env", CXX="/no/compiler")
    backends, messages = compare(command, tmp_path)
    assert backends == {"portable"} and messages.count("portable back end") == 1
    forced = subprocess.run(
        [command, "run", "--backend", "native"], cwd=tmp_path, capture_output=True, text=True
    )
    assert forced.returncode == 2 and "native" in forced.stderr
