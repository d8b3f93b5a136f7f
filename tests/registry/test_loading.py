import json
import types

import pytest
import torch

import calkit
from calkit import PluginError, Registry


def loss_plugin(name="mine", value=1, hook="@calkit.hookimpl\ndef calkit_losses"):
    return f'''
import torch, calkit

class Constant(torch.nn.Module):
    """Always the same."""
    def __init__(self, *, scale: float = 1.0):
        super().__init__()
        self.value = {value} * scale

{hook}():
    return {{"{name}": Constant}}
'''


class Hooks:
    def __init__(self, name="mine"):
        self.name = name

    @calkit.hookimpl
    def calkit_losses(self):
        return {self.name: torch.nn.CrossEntropyLoss}


@pytest.mark.parametrize(
    "form", ["mine.py", "./mine.py", "mine", "folder/other.py", "folder.other", "~/mine.py"]
)
def test_a_plugin_is_named_by_path_or_module(write, form, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("mine.py", loss_plugin())
    write("folder/other.py", loss_plugin())
    assert calkit.loss("mine:scale=3", plugins=[form]).value == 3


@pytest.mark.parametrize("plugin", [Hooks, Hooks()])
def test_a_plugin_can_be_a_class_or_an_object(plugin):
    assert calkit.loss("mine:label_smoothing=0.2", plugins=[plugin]).label_smoothing == 0.2


def test_plugins_given_to_one_call_reach_no_other(write):
    calkit.loss("mine", plugins=[write("mine.py", loss_plugin())])
    with pytest.raises(PluginError, match=r"There is no loss 'mine'.*-p FILE"):
        calkit.loss("mine")


def test_a_file_imports_the_modules_beside_it(write):
    write("folder/amount.py", "AMOUNT = 5")
    plugin = write("folder/mine.py", loss_plugin(value="__import__('amount').AMOUNT"))
    assert calkit.loss("mine", plugins=[plugin]).value == 5


def test_a_file_named_like_a_library_does_not_hide_it(write):
    assert calkit.loss("mine", plugins=[write("json.py", loss_plugin())]).value == 1
    assert __import__("json") is json


def test_an_edited_file_is_run_again_and_its_digest_changes(write):
    registries = [Registry([write("mine.py", loss_plugin(value=value))]) for value in (1, 2, 1)]
    assert [registry.loss("mine").value for registry in registries] == [1, 2, 1]
    first, second, third = (registry.provenance()[-1]["digest"] for registry in registries)
    assert first == third != second


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nimport no_such_library", r"failed to load: ModuleNotFoundError.*bad.py, line 2"),
        ("def broken(:", "failed to load: SyntaxError.*line 1"),
        ("raise SystemExit(3)", "failed to load: SystemExit"),
        ("import calkit", "registers nothing"),
        ("import calkit\n@calkit.hookimpl\ndef calkit_losses(): return {}", "registers nothing"),
        (loss_plugin(hook="@calkit.hookimpl\ndef calkit_loses"), "Did you mean 'calkit_losses'"),
        (loss_plugin(hook="@calkit.hookimpl\ndef losses"), "unknown hook losses"),
        (loss_plugin() + "def calkit_expert(): ...", "Did you mean 'calkit_experts'"),
        (loss_plugin(hook="def calkit_losses"), "lacks the decorator"),
        (loss_plugin(name="a:b"), "Use letters"),
        (loss_plugin().replace(": Constant}", ": Constant()}"), "class or function"),
        (loss_plugin().replace(": Constant}", ": lambda logits, labels: 0}"), "class or function"),
        (loss_plugin().replace("calkit_losses", "calkit_gates"), r"takes \(shapes, count"),
        (loss_plugin().replace('{"mine": Constant}', "[Constant]"), "must return a dict"),
        (loss_plugin().replace("scale: float", "scale: 'Unknown'"), "NameError"),
        (loss_plugin() + "@calkit.hookimpl\ndef calkit_gates(): 1 / 0", "in a hook: ZeroDivisionError"),
    ],
)
def test_a_faulty_plugin_is_an_error_that_names_it_and_adds_nothing(write, source, message):
    write("bad.py", source)
    with pytest.raises(PluginError, match=message) as error:
        Registry(["bad.py"])
    assert "bad.py" in str(error.value)
    lenient = Registry(["bad.py", Hooks("fine")], strict=False)
    assert {entry.name for entry in lenient.entries()} - {entry.name for entry in Registry().entries()} == {
        "fine"
    }


@pytest.mark.parametrize("source", ["absent.py", "absent", "no:absent", ""])
def test_a_plugin_that_is_not_there_is_one_message(cli, source):
    result = cli("check", "-p", source)
    assert (
        result.status == 2 and len(result.err.splitlines()) == 1 and source.removeprefix("no:") in result.err
    )


def test_an_installed_plugin_that_fails_stops_only_who_asks_for_it(install, cli):
    install("shaky", "raise RuntimeError('no luck')")
    assert calkit.calibrator("ts").name == "ts"
    listing = cli("plugins")
    assert listing.status == 0 and "The plugin shaky failed to load: RuntimeError: no luck" in listing.out
    assert "no luck" in json.loads(cli("plugins", "--json").out)["failures"]["shaky"]
    for arguments in ["-p", "shaky"], ["-c", "shaky"], ["--expert", "one_of_its_experts"]:
        result = cli("run", *arguments)
        assert result.status == 2 and "no luck" in result.err
    assert "shaky" not in Registry(["no:shaky"]).failures


def test_the_listing_goes_on_past_a_given_plugin_that_fails(write, cli):
    result = cli("plugins", "-p", write("bad.py", "1 / 0"))
    assert result.status == 2 and "calibrator gets" in result.out and "ZeroDivisionError" in result.err


def test_the_listing_shows_kind_origin_options_and_description(install, cli):
    install("extra", loss_plugin().replace("Always", "[bold]Always"))
    words = " ".join(cli("plugins").out.split())
    assert "loss mine from extra, extra 1.2 [bold]Always the same. scale=1.0" in words
    (entry,) = [e for e in json.loads(cli("plugins", "--json").out)["plugins"] if e["name"] == "mine"]
    assert entry["options"] == {"scale": {"type": "float", "default": 1.0}}
    assert (entry["kind"], entry["origin"], entry["package"]) == ("loss", "extra", "extra 1.2")


def test_one_plugin_by_flag_and_by_entry_point_loads_once(install, write):
    installed = install("extra", loss_plugin(), point="nickname")
    source = write("checkout/extra.py", loss_plugin())
    registry = Registry(["extra", "nickname", installed, source, source])
    assert len(registry.provenance()) == len(Registry().provenance())
    assert registry.entry("loss", "mine").origin == "nickname"


def test_packages_with_equal_init_files_are_two_plugins(write):
    for name in "first", "second":
        write(f"{name}/__init__.py", "from .core import calkit_losses")
        write(f"{name}/core.py", loss_plugin(name))
    assert {"first", "second"} <= {entry.name for entry in Registry(["first", "second"]).entries("loss")}


def test_two_plugins_with_one_name_are_an_error_that_names_both(write):
    write("a.py", loss_plugin())
    write("b.py", loss_plugin(value=2))
    with pytest.raises(PluginError, match=r"a\.py and b\.py both register the loss 'mine'"):
        Registry(["a.py", "b.py"])
    with pytest.raises(PluginError, match="both register"):
        Registry([Hooks(), Hooks()])


def test_a_name_that_two_installed_plugins_claim_goes_to_neither(install):
    install("extra", loss_plugin("focal", 7))
    with pytest.raises(PluginError, match=r"focal and extra both register the loss 'focal'.*-p no:focal"):
        calkit.loss("focal")
    assert calkit.loss("nll") is not None
    assert calkit.loss("focal", plugins=["no:focal"]).value == 7
    assert calkit.loss("focal", plugins=["no:extra"]).gamma == 1


def test_a_built_in_is_replaced_only_on_purpose(write):
    write("mine.py", loss_plugin("label_smoothing", 4))
    with pytest.raises(PluginError, match="-p no:label_smoothing"):
        Registry(["mine.py"])
    for plugins in ["mine.py", "no:label_smoothing"], ["no:smoothing", "mine.py"]:
        assert Registry(plugins).loss("label_smoothing").value == 4


def test_no_takes_a_plugin_or_one_of_its_entries():
    assert Registry(["no:experts"]).entries("expert") == []
    names = {entry.name for entry in Registry(["no:gin"]).entries("expert")}
    assert "gcn" in names and "gin" not in names
    with pytest.raises(calkit.InputError, match="Did you mean 'gets'"):
        Registry(["no:getz"])


@pytest.mark.parametrize(("spec", "hint"), [("getz", "Did you mean 'gets'"), ("focal", "among the losses")])
def test_an_unknown_name_gets_a_hint(spec, hint):
    with pytest.raises(PluginError, match=hint):
        calkit.calibrator(spec)


def test_a_factory_must_make_its_kind():
    hooks = types.SimpleNamespace(
        calkit_losses=calkit.hookimpl(lambda: {"odd": lambda: 3}),
        calkit_calibrators=calkit.hookimpl(lambda: {"odd": torch.nn.Identity}),
    )
    with pytest.raises(PluginError, match=r"must be a torch\.nn\.Module"):
        calkit.loss("odd", plugins=[hooks])
    with pytest.raises(PluginError, match=r"must be a calkit\.Calibrator"):
        calkit.calibrator("odd", plugins=[hooks])
