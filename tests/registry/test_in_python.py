import copy
import pickle
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import calkit
from calkit.experiment import Config, run_experiment
from calkit_plugins.gets.gets import GETS

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"


class Linear(torch.nn.Linear):
    def __init__(self, shapes, *, bias: bool = True):
        super().__init__(shapes.classes, shapes.outputs, bias)

    def forward(self, batch):
        return super().forward(batch.logits)


def fit(model, toy):
    return model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)


def probs(model, toy):
    return model.predict_proba(toy.graph, toy.logits)


def test_a_registered_expert_is_fitted_and_saved_with_its_options(toy):
    calkit.register(experts={"mine": Linear})
    model = fit(calkit.calibrator("gets", experts=["mine:bias=false"], max_epochs=3), toy)
    model.save("model.safetensors")
    loaded = calkit.load("model.safetensors")
    assert loaded.expert_names[-1] == "mine:bias=false"
    assert loaded.module.mixture.experts[-1].bias is None
    assert torch.equal(probs(loaded, toy), probs(model, toy))


def test_a_cell_can_be_run_again(write):
    for loss in torch.nn.CrossEntropyLoss, torch.nn.NLLLoss:
        calkit.register(losses={"mine": loss})
        assert type(calkit.loss("mine")) is loss
    assert [plugin["name"] for plugin in calkit.Registry().provenance()].count("calkit.register") == 1
    for name in "NLLLoss", "L1Loss", "NLLLoss":
        hook = (
            f"import calkit, torch\n@calkit.hookimpl\ndef calkit_losses(): return dict(own=torch.nn.{name})"
        )
        calkit.register(write("own.py", hook))
        assert type(calkit.loss("own")).__name__ == name


def test_registering_over_a_built_in_takes_replace_and_is_all_or_nothing():
    with pytest.raises(calkit.PluginError, match=r"focal and calkit\.register.*replace=True"):
        calkit.register(EXAMPLES / "neighbours.py", losses={"focal": torch.nn.NLLLoss})
    assert "neighbours" not in [entry.name for entry in calkit.Registry().entries()]
    assert type(calkit.loss("focal")).__name__ == "Focal"
    calkit.register(losses={"focal": torch.nn.NLLLoss}, replace=True)
    assert type(calkit.loss("focal")) is torch.nn.NLLLoss
    assert type(calkit.loss("focal", plugins=[EXAMPLES / "neighbours.py"])) is torch.nn.NLLLoss


def test_registering_nothing_is_an_error():
    with pytest.raises(calkit.PluginError, match="registers nothing"):
        calkit.register()


def test_a_saved_calibrator_asks_for_its_plugin_and_does_not_import_it(toy):
    plugins = [shutil.copy(EXAMPLES / "neighbours.py", ".")]
    fit(calkit.calibrator("gets:experts=neighbours,max_epochs=1", plugins=plugins), toy).save("m.safetensors")
    with pytest.raises(calkit.PluginError, match=r"There is no expert 'neighbours'.*-p FILE"):
        calkit.load("m.safetensors")
    assert calkit.load("m.safetensors", plugins=plugins).expert_names[-1] == "neighbours"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize(
    "spec",
    [entry.name for entry in calkit.Registry().entries("calibrator")] + ["gets:experts=[mine,pagerank_gcn]"],
)
@pytest.mark.slow
def test_a_copy_predicts_the_same_and_fits_by_itself(toy, spec, clone):
    calkit.register(experts={"mine": Linear}, losses={"unpicklable": lambda: torch.nn.NLLLoss()})
    registry = calkit.Registry([EXAMPLES / "pagerank_gcn.py", "no:gin"])
    brief = {"max_epochs": 2} if "max_epochs" in registry.prepare("calibrator", spec)[0].options else {}
    model = fit(registry.calibrator(spec, **brief), toy)
    expected, twin = probs(model, toy), clone(model)
    assert torch.equal(probs(twin, toy), expected)
    assert torch.equal(probs(fit(twin, toy), toy), expected)
    assert twin.module is not model.module
    assert [e.name for e in twin.registry.entries()] == [e.name for e in registry.entries()]


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["gets:experts=pagerank_gcn", "degree_ts"])
def test_a_pickle_finds_its_plugin_files_from_another_process_and_folder(toy, tmp_path, spec):
    plugins = [shutil.copy(EXAMPLES / name, ".") for name in ("pagerank_gcn.py", "degree_scaling.py")]
    model = fit(calkit.calibrator(spec, plugins=plugins, max_epochs=2), toy)
    script = (
        "import pickle, sys, torch; model, graph, logits, expected = pickle.load(sys.stdin.buffer)\n"
        "torch.testing.assert_close(model.predict_proba(graph, logits), expected)"
    )
    (tmp_path / "elsewhere").mkdir()
    packed = pickle.dumps((model, toy.graph, toy.logits, probs(model, toy)))
    subprocess.run([sys.executable, "-c", script], input=packed, cwd=tmp_path / "elsewhere", check=True)


@pytest.mark.slow
def test_an_experiment_uses_records_and_never_caches_what_a_notebook_registered():
    config = Config(
        datasets=["generated"], calibrators=["gets:max_epochs=1"], experts=["mine"], runs=1, epochs=2
    )
    made = []
    for version in 1, 2:
        calkit.register(experts={"mine": lambda shapes, v=version: made.append(v) or Linear(shapes)})
        results = run_experiment(config, "out")
        assert not results["failures"] and "calkit.register" in [each["name"] for each in results["plugins"]]
    assert set(made) == {1, 2}


def narrow(registry, *, hidden: calkit.Count):
    return registry.calibrator("gets", hidden=2 * hidden, experts=["mlp"], max_epochs=3)


def sharpened(*, factor: float = 1.0):
    """Nothing but the function's own argument holds the factor."""

    class Sharpen(torch.nn.Module):
        def forward(self, batch):
            return factor * batch.logits

    class Fixed(calkit.Calibrator):
        def build(self, shapes):
            return Sharpen()

        def solve(self, module, problem):
            pass

    return Fixed()


@pytest.mark.parametrize("spec", ["narrow:hidden=3", "sharpened:factor=3", "released:max_epochs=3"])
def test_a_calibrator_that_a_function_makes_can_be_loaded(toy, spec):
    released = partial(GETS, preset="paper/cora")
    calkit.register(calibrators={"narrow": narrow, "sharpened": sharpened, "released": released})
    model = fit(calkit.calibrator(spec), toy)
    model.save("model.safetensors")
    loaded = calkit.load("model.safetensors")
    assert loaded.options == model.options
    assert torch.equal(probs(loaded, toy), probs(model, toy))


def test_a_run_seeds_a_calibrator_whose_function_takes_no_seed():
    calkit.register(calibrators={"narrow": narrow})
    specs = ["narrow:hidden=3", "gets:hidden=6,experts=[mlp],max_epochs=3"]
    results = run_experiment(Config(calibrators=specs, runs=1, seed=5, epochs=2, device="cpu"))
    assert not results["failures"]
    made, direct = (row["diagnostics"]["experts"]["gate_weights"] for row in results["rows"][1:])
    assert made == direct


def test_a_run_adds_its_experts_to_those_that_a_calibrator_has_by_default():
    class Own(GETS):
        experts: tuple[str, ...] = ("mine:bias=false",)

    calkit.register(experts={"mine": Linear}, calibrators={"own": Own})
    results = run_experiment(Config(calibrators=["own:max_epochs=1"], experts=["mine"], runs=1, epochs=2))
    assert results["rows"][1]["diagnostics"]["experts"]["names"][-2:] == ["mine:bias=false", "mine"]
