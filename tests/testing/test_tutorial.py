import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import calkit
from calkit.registry.kinds import HOOKS, KINDS
from calkit.testing.checking import RULES

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "plugins"
TUTORIAL, REFERENCE = ((ROOT / "docs" / name).read_text("utf-8") for name in ("plugins.md", "reference.md"))


@pytest.mark.parametrize("hook", HOOKS)
def test_every_hook_has_a_section_and_an_example(hook):
    assert re.search(rf"^## `{hook}`\n\n[^#]", REFERENCE, re.MULTILINE)
    assert f"def {hook}():" in TUTORIAL


def test_the_reference_lists_each_rule_with_its_kinds():
    listed = re.findall(r"^\| ([a-z ]+) \| ([a-z, ]+) \|", REFERENCE.partition("## Rules")[2], re.MULTILINE)
    groups = {"all": "experts, gates, calibrators, losses", "all but losses": "experts, gates, calibrators"}
    documented = {(rule, f"calkit_{kind}") for rule, to in listed for kind in groups.get(to, to).split(", ")}
    assert documented == {(rule.name, kind.hook) for kind in KINDS.values() for rule in RULES[kind.name]}


@pytest.mark.parametrize("name", sorted(file.name for file in EXAMPLES.iterdir() if file.is_file()))
def test_the_tutorial_shows_the_example_as_it_is(name):
    assert (EXAMPLES / name).read_text() in TUTORIAL


def test_the_first_expert_has_ten_lines():
    first = TUTORIAL.split("```")[1].removeprefix("python")
    assert len([line for line in first.splitlines() if line]) == 10


@pytest.mark.slow
@pytest.mark.pyg
def test_the_examples_install_as_a_package(tmp_path):
    source, site = shutil.copytree(EXAMPLES, tmp_path / "source"), tmp_path / "site"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        source,
    ]
    subprocess.run(pip, check=True)
    # sage.py comes by flag too, and must load once.
    flags = "--expert neighbours --expert pagerank_gcn --expert sage --gate by_degree --loss entropy_bonus"
    command = f"run -p source/sage.py {flags} -c gets:max_epochs=3 -c degree_ts --runs 1 --epochs 5 --out out"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))
    }
    subprocess.run([sys.executable, "-m", "calkit", *command.split()], check=True, env=environment)
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert [row["calibrator"] for row in results["rows"]] == [
        "uncalibrated",
        "gets:max_epochs=3",
        "degree_ts",
    ]
    installed = {each["name"] for each in results["plugins"] if each["package"] == "calkit-examples 0.1.0"}
    assert installed == {file.stem for file in EXAMPLES.glob("*.py")}


def test_a_broken_expert_gets_the_message_that_the_tutorial_shows(cli, write):
    sound = (EXAMPLES / "neighbours.py").read_text()
    write("neighbours.py", sound.replace(".context.logits", ".context.logits.relu_()"))
    result = cli("check", "-p", "neighbours.py")
    assert result.status == 1 and f"```text\n{result.out}```" in TUTORIAL


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "-c gets:max_epochs=1,inputs=[] --expert own:hidden=32,layers=3",
        "-c gets:max_epochs=1,experts=[[own:hidden=32,layers=3]]",
        "--config settings.toml",
    ],
)
def test_options_reach_an_expert_in_each_way(cli, write, flags):
    write("settings.toml", 'calibrators = ["gets:max_epochs=1"]\nexperts = ["own:hidden=32,layers=3"]')
    neighbours, seen = (
        calkit.Registry([EXAMPLES / "neighbours.py"]).entry("expert", "neighbours").factory,
        set(),
    )

    def own(shapes, *, hidden: int = 16, layers: int = 2):
        seen.add((hidden, layers))
        return neighbours(shapes)

    calkit.register(experts={"own": own})
    assert cli("run", "--runs", 1, "--epochs", 1, *flags.split()).status == 0
    assert seen == {(32, 3)}
