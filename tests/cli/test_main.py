import subprocess
import sys
from importlib.metadata import version

import pytest

PLUGIN = """
import os

import torch
import torch_geometric

import calkit

class Log:
    def __del__(self, write=os.write):
        write(1, b"finalised")

log = Log()
log.itself = log

@calkit.hookimpl
def calkit_losses():
    return {"mine": lambda: torch.nn.CrossEntropyLoss()}
"""


def calkit_command(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, **options)


def test_the_version_comes_without_torch():
    done = calkit_command("-X", "importtime", "-m", "calkit", "--version")
    assert done.stdout == f"calkit {version('calkit')}\n"
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.slow
@pytest.mark.pyg(layers=False)
def test_a_plugin_that_imports_pyg_adds_no_output_and_is_finalised(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    done = calkit_command("-m", "calkit", "plugins", "-p", "mine.py", cwd=tmp_path)
    assert done.stderr == "" and done.stdout.endswith("finalised")
