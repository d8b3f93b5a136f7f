import gzip

import numpy as np
import pytest
import torch

import calkit
from calkit.collections import GraphSet, load_collection, node_features, read_smiles, read_tu

MOLECULES = "toxic,name,smiles,sweet\n1,ethanol,CCO,\n0,benzene,c1ccccc1,1\n,salt,[Na+].[Cl-],0\n"


def table(tmp_path, text, name="molecules.csv"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_a_tu_folder(tu_folder, edge_set):
    graphs = load_collection(tu_folder)
    assert (graphs.name, graphs.task.name, graphs.class_names) == ("TINY", "graph", ("-1", "1"))
    assert (graphs.sizes.tolist(), graphs.labels.tolist()) == ([3, 2, 1], [1, 0, 1])
    assert node_features(graphs.graph)[:2].tolist() == [[0.5, 1, 0], [1.5, 0, 1]]
    assert edge_set(graphs.subset([1, 2]).graph) == {(0, 1), (1, 0)}


@pytest.mark.parametrize(("folder", "name"), [("ENZYMES", "ENZYMES"), ("PROTEINS_cleaned", "PROTEINS")])
@pytest.mark.pyg(layers=False)
def test_real_tu_folders_agree_with_pyg(data_dir, monkeypatch, folder, name):
    from torch_geometric.io import read_tu_data

    monkeypatch.setenv("CALKIT_DATA", str(data_dir))
    graphs = load_collection(name.lower())
    expected, slices, _ = read_tu_data(str(data_dir / "raw" / folder), name)
    assert torch.equal(graphs.labels, expected.y) and torch.equal(graphs.offsets, slices["x"])
    torch.testing.assert_close(node_features(graphs.graph), expected.x)
    assert graphs.graph.num_edges == expected.num_edges + expected.num_nodes


@pytest.mark.parametrize(
    ("part", "text", "message"),
    [
        ("A", "1, 7\n", "Row 1 .* outside 1 to 6"),
        ("A", "1, 2\n3, 4\n", "Row 2 .* different graphs"),
        ("A", "1, x\n", "Cannot read"),
        ("graph_indicator", "1\n2\n1\n2\n2\n3\n", "in order"),
        ("graph_labels", "1\n0\n", "has 2 rows"),
        ("graph_labels", "1\n0.5\n2\n", "whole numbers"),
        ("graph_labels", "1\n1\n1\n", "two classes"),
        ("node_attributes", "1\n2\nnan\n4\n5\n6\n", "NaN"),
    ],
)
def test_a_broken_tu_folder(tu_folder, part, text, message):
    (tu_folder / f"TINY_{part}.txt").write_text(text)
    with pytest.raises(calkit.InputError, match=message):
        read_tu(tu_folder)


@pytest.mark.pyg(layers=False)
def test_molecules_agree_with_pyg(tmp_path, edge_set):
    from torch_geometric.utils import from_smiles

    graphs = read_smiles(table(tmp_path, MOLECULES))
    assert (graphs.task.name, graphs.class_names) == ("multilabel", ("toxic", "sweet"))
    assert graphs.labels.tolist() == [[1, -1], [0, 1], [-1, 0]]
    for item, smiles in enumerate(["CCO", "c1ccccc1", "[Na+].[Cl-]"]):
        assert edge_set(graphs.subset([item]).graph) == edge_set(from_smiles(smiles))
    features = node_features(graphs.graph)
    assert (features.sum(1) == 6).all() and len(features.unique(dim=0)) == 6


@pytest.mark.parametrize(
    "data",
    [
        MOLECULES.replace("\n", "\r\n").encode("utf-8-sig"),
        MOLECULES.replace(",", ";").replace("smiles", "SMILES").encode(),
        MOLECULES.replace(",", "\t").replace("\t\n", "\tNA\n").encode("utf-16"),
        b",toxic,smiles,sweet\n0,1.0,CCO,\n1,0.0,c1ccccc1,1.0\n2,,[Na+].[Cl-],0.0\n",
    ],
)
def test_molecules_as_people_save_them(tmp_path, data):
    (tmp_path / "saved.csv.gz").write_bytes(gzip.compress(data))
    graphs = load_collection(tmp_path / "saved.csv.gz")
    assert graphs.name == "saved" and graphs.labels.tolist() == [[1, -1], [0, 1], [-1, 0]]


def test_one_label_column_is_graph_classification(tmp_path):
    with pytest.warns(calkit.CalibrationWarning, match="'Class' alone"):
        named = read_smiles(table(tmp_path, "smiles,Class,flag\nC,base,0\nCC,acid,1\nCCC,,1\n"))
    assert (named.class_names, named.labels.tolist()) == (("acid", "base"), [1, 0, -1])
    chosen = read_smiles(table(tmp_path, MOLECULES), labels=["sweet"])
    assert (chosen.task.name, chosen.labels.tolist()) == ("graph", [-1, 1, 0])


def test_named_classes_are_read_as_in_a_file_of_labels(tmp_path):
    graphs = read_smiles(table(tmp_path, "smiles,label\nC,base\nCC,Base\nCO,acid\nCN,-1\n"))
    assert (graphs.class_names, graphs.labels.tolist()) == (("Base", "acid"), [0, 0, 1, -1])


def test_a_bad_molecule_takes_its_own_label_with_it(tmp_path):
    with pytest.warns(calkit.CalibrationWarning, match="2 of 4 .* row 2"):
        graphs = read_smiles(table(tmp_path, "smiles,active\nC,0\nC1CC,0\n,0\nCCC,1\n"))
    assert (graphs.sizes.tolist(), graphs.labels.tolist()) == ([1, 3], [0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("formula,label\nC,1\nCC,0\n", "column called 'smiles'"),
        ("smiles,logp\nC,1.5\nCC,0.2\n", "no column holds labels"),
        ("smiles,y\nC,1.5\nCC,0.2\n", "regression"),
        ("smiles,y\nC,inf\nCC,0\n", "no class"),
        ("smiles,a,b\nC,yes,no\nCC,no,no\n", "no column holds labels"),
        ("smiles,a,b\n" + "C,0,1\n" * 20 + "C,2,0\n", "'a' has 2 in data row 21"),
        ("smiles,a,b\n" + "C,0,1\n" * 20 + "C,yes,0\n", "'a' has 'yes' in data row 21"),
        ("smiles,a,b\nC,-1,1\nCC,1,-1\n", "Write negatives as 0"),
        ("smiles,label\nxx,1\nyy,0\n", "none of its SMILES"),
    ],
)
def test_a_broken_table(tmp_path, text, message):
    with pytest.raises(calkit.InputError, match=message):
        read_smiles(table(tmp_path, text))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:RDKit cannot parse")
def test_tox21(data_dir):
    graphs = load_collection(data_dir / "raw" / "tox21")
    assert 8000 <= len(graphs) <= 8014 and graphs.classes == 12
    assert (graphs.labels < 0).float().mean() == pytest.approx(0.17, abs=0.005)


def test_names_and_paths(tu_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CALKIT_DATA", str(tmp_path))
    assert load_collection("tiny").labels.equal(load_collection(tu_folder).labels)
    for name, message in [
        ("celeba", "not downloaded"),
        ("reddit", "use calkit.data.load_dataset"),
        (tmp_path, "is no dataset"),
        ("absent.csv", "absent.csv"),
    ]:
        with pytest.raises(calkit.InputError, match=message):
            load_collection(name)
    (tmp_path / "tiny.npz").touch()
    with pytest.raises(calkit.InputError, match=r"tiny\.npz has a label for each node"):
        load_collection("tiny")


@pytest.mark.parametrize(
    ("pairs", "labels", "message"),
    [
        ([], [], "empty"),
        ([([[0], [2]], 2), ([], 2)], [0, 1], "Graph 0 has an edge to node 2"),
        ([([], 2), ([], 0)], [0, 1], "Graph 1 needs"),
        ([([], np.ones((2, 3))), ([], np.ones((2, 4)))], [0, 1], "Graph 1 has 4 features"),
        ([([], 2)] * 2, [0, 1, 1], "2 graphs"),
        ([([], 2)] * 2, [[0, 1], [1, 1]], "multilabel=True"),
        ([([], 2)] * 2, [0.5, 1], "whole numbers"),
    ],
)
def test_broken_graphs(pairs, labels, message):
    with pytest.raises(calkit.InputError, match=message):
        GraphSet.from_graphs(pairs, labels)
