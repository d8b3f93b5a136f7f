from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import calkit
from calkit.experiment import Config, read_config
from calkit.experiment.plan import check_names
from calkit.registry.options import parse_spec

SHIPPED = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize("table", [2, 3, 6, 7, 10, 11, 12])
def test_a_shipped_config_names_only_what_exists(table):
    config = read_config(SHIPPED / f"table{table}.toml")
    check_names(config, calkit.Registry())
    assert sorted(config.datasets) == sorted(calkit.PAPER_DATASETS) and "gets" in config.specs()


def test_a_grid_is_crossed_and_flags_override_the_file(run, write_graph, write_plugin, tmp_path):
    write_graph(), write_plugin()
    file = tmp_path / "grid.toml"
    file.write_bytes(
        b'\xef\xbb\xbfdatasets = ["toy.npz"]\r\nplugins = ["fixed_plugin.py"]\r\ncalibrators = ["fixed"]\r\n'
        b"runs = 9\r\nepochs = 5\r\n[grid.cagcn]\r\nmax_epochs = [1, 2]\r\nlr = [0.1, 1e-5]\r\n"
    )
    rows = run("--config", file, "--runs", 1).rows
    specs = [f"cagcn:max_epochs={epochs},lr={lr}" for epochs in (1, 2) for lr in (0.1, 1e-5)]
    assert [row["calibrator"] for row in rows] == ["uncalibrated", "fixed", *specs]
    assert [row["epochs"] for row in rows[2:]] == [1, 1, 2, 2]
    assert len(run("--config", file, "--runs", 1, "-c", "ts").rows) == 2


@given(st.lists(st.sampled_from(["logits", "features", "logits+structure"]), min_size=1), st.integers(1, 9))
def test_a_grid_value_survives_its_spec(inputs, gamma):
    loss = f"maxent:gamma={gamma},form=mean"
    (spec,) = Config(grid={"gets:k=1": {"inputs": [inputs], "loss": [loss]}}).specs()
    options = calkit.calibrator(spec).options
    assert (parse_spec(spec)[0], list(options["inputs"]), options["loss"], options["k"]) == (
        "gets",
        inputs,
        loss,
        1,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('dataset = ["cora"]', "Did you mean 'datasets'"),
        ('[files]\nlabel = "y.csv"', "Did you mean 'labels'"),
        ("[grid.gets]\nhiden = [1]", "Did you mean 'hidden'"),
        ("[grid.getz]\nhidden = [1]", "Did you mean 'gets'"),
        ("[grid.gets]\nhidden = [8, -1]", "hidden"),
        ("[grid.gets]\nhidden = []", "at least one value"),
        ("[grid.gets]\n" + "".join(f"o{i} = [1, 2, 3]\n" for i in range(30)), "limit"),
        ('runs = "many"', "runs"),
        ("runs = ", "line 1"),
    ],
)
def test_a_faulty_config_names_the_cause(run, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text + "\n")
    result = run("--config", tmp_path / "bad.toml")
    assert result.status == 2 and message in result.err and not result.done
