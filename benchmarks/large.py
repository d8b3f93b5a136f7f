"""Fits and applies a calibrator on shards: python -m benchmarks.large FOLDER --memory 3GB."""

import resource
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import typer

_SAMPLE_SECONDS = 0.05


def _measured(arguments: list[str], folder: Path) -> str:
    """A row of the table. Anonymous memory is what is resident, less the pages of files."""
    before, start, peak, disk = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0, 0
    with psutil.Popen([sys.executable, "-m", "calkit", *arguments], stdout=sys.stderr) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                usage = process.memory_info()
                peak = max(peak, usage.rss - usage.shared)
                disk = max(disk, sum(file.stat().st_size for file in folder.glob(".calkit-spill-*/*/*")))
            time.sleep(_SAMPLE_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic() - start
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"| {arguments[0]} | {wall:.0f} s | {cpu:.0f} s | {peak / 1e9:.2f} GB | {disk / 1e9:.1f} GB |"


def main(folder: Path, memory: str = "3GB", fit: str = "", both: str = "") -> None:
    """FOLDER is from benchmarks.shards. `fit` has more options for that command, and `both` for each."""
    model, labels = str(folder / "model.safetensors"), str(folder / "labels")
    shared = [f"--{role}={folder / role}" for role in ("logits", "features", "edges")]
    shared += ["--train", labels, "--memory", memory, *shlex.split(both)]
    fitting = ["fit", "--labels", labels, "--calibration", labels, "--out", model, *shlex.split(fit)]
    applying = ["apply", model, "--known", labels, "--out", str(folder / "calibrated.parquet")]
    print(
        "| Command | Wall time | CPU time | Peak anonymous memory | Peak spill files |\n|---|--:|--:|--:|--:|"
    )
    for command in (fitting, applying):
        print(_measured([*command, *shared], folder), flush=True)


if __name__ == "__main__":
    typer.run(main)
