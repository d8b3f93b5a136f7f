"""Runs the commands and code of the README and of docs/, page by page, as a reader would.

A block under `<!-- not run: why -->` is left out, and one under `<!-- file: name -->` is saved as that file.
A page's Python blocks share their names; `<!-- given: code -->` supplies those that a reader brings along.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from calkit.utils.pyg import pyg_fault

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs" / "index.md"})]
BLOCK = re.compile(r"^(?:<!-- (not run|file|given): (.*?) -->\n+)?```(\w*)\n([\s\S]*?)^```", re.MULTILINE)


def steps_of(page):
    for mark, name, language, code in BLOCK.findall(page.read_text("utf-8")):
        if mark == "file":
            yield f"pathlib.Path({name!r}).write_text({code!r}, 'utf-8')"
        elif mark == "given":
            yield f"{name}\nexec({code!r}, globals())"
        elif not mark and language == "python":
            yield f"exec({code!r}, globals())"
        elif not mark and language == "bash":
            yield f"subprocess.run(['bash', '-e', '-o', 'pipefail', '-c', {code!r}], check=True)"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if list(steps_of(page))], ids=lambda page: page.name)
def test_the_page_runs(page, tmp_path, request):
    for folder in ("examples", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "tests" / "support" / "stand_ins.py", tmp_path)
    (tmp_path / "page.py").write_text("\n".join(["import pathlib, subprocess", *steps_of(page)]), "utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "MPLBACKEND": "agg"}
    if any("cora" in step for step in steps_of(page)):
        environment["CALKIT_DATA"] = str(request.getfixturevalue("data_dir"))
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    if done.returncode and re.search("torch_geometric|needs PyG", done.stdout + done.stderr) and pyg_fault():
        pytest.skip(pyg_fault().splitlines()[0])
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`.*?`", "", BLOCK.sub("", page.read_text("utf-8")))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
