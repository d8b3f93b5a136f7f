"""Rows are joined by id, and labels to classes by name."""

import networkx as nx
import pandas as pd
import pytest

from calkit import InputError
from calkit.io import Layout, load_inputs

LOGITS = "id,cat,dog\n30,0.5,1.5\n10,2.5,0.5\n20,0.5,0.75\n"
BARE = "2.5,0.5\n0.5,0.75\n0.5,1.5\n"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("id,label\n20,dog\n30,dog\n10,cat\n", [0, 1, 1]),
        ("id,label\n20,DOG\n30,Dog\n10,cat\n", [0, 1, 1]),
        ("20 1\n30 1\n10 0\n", [0, 1, 1]),
        ("20,dog\n10,cat\n", [0, 1, -1]),
        ("dog,20\ndog,30\ncat,10\n", [0, 1, 1]),
        ("id,label\n20,1.0\n30,\n10,0.0\n", [0, 1, -1]),
        ("id,label\n20,dog\n30,-1\n10,-100\n", [-1, 1, -1]),
        ("node,split,target\n20,test,1\n30,test,1\n10,train,0\n", [0, 1, 1]),
    ],
)
def test_labels_follow_their_ids(load, labels, expected):
    assert load(logits=LOGITS, labels=labels).labels.tolist() == expected


def test_a_blank_line_among_labels_without_ids_is_an_empty_cell(load):
    assert load(logits=BARE, labels="label\n0\n\n1\n").labels.tolist() == [0, -1, 1]
    assert load(logits=BARE, labels="label\n0\n\n1\n1\n").labels.tolist() == [0, 1, 1]


@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_an_empty_row_among_logits_without_ids_is_refused_by_its_line(load, columns):
    table = pd.DataFrame({"a": [0.5, None, 1.5], "b": [2.5, None, 0.5]})[columns]
    with pytest.raises(InputError, match=r"row 2 \(line 3.* is empty"):
        load(logits=table.to_csv(index=False))


def test_names_for_unnamed_columns_are_given_or_borne_out_by_the_scores(load):
    assert load(logits=BARE, labels="label\ncat\ndog\ndog\n").class_names == ["cat", "dog"]
    with pytest.raises(InputError, match="--classes"):
        load(logits=BARE, labels="label\ndog\ncat\ncat\n")
    assert load(logits=BARE, labels="dog\ncat\ncat\n", class_names=["dog", "cat"]).labels.tolist() == [
        0,
        1,
        1,
    ]


def test_classes_numbered_from_one(load):
    with pytest.raises(InputError, match="numbered from 0 to 1"):
        load(logits=BARE, labels="1\n2\n2\n")
    assert load(logits=BARE, labels="1\n2\n2\n", class_names=["1", "2"]).labels.tolist() == [0, 1, 1]


def test_columns_are_matched_to_those_of_the_fit(load):
    fitted = load(logits=LOGITS, features="id,a,b\n10,1,2\n20,3,4\n30,5,6\n").layout
    data = load(logits="id,p_dog,p_Cat\n7,1.5,0.5\n", features="id,b,a\n7,2,1\n", fitted=fitted)
    assert (data.logits.tolist(), data.graph.features.tolist()) == ([[0.5, 1.5]], [[1, 2]])
    with pytest.raises(InputError, match="no column for 'cat'"):
        load(logits="id,dog,emu\n7,1.5,0.5\n", fitted=fitted)


def test_a_first_column_of_known_ids_is_no_feature(load):
    assert load(logits=LOGITS, features="20 3 4\n10 1 2\n30 5 6\n").graph.features.tolist() == [
        [1, 2],
        [3, 4],
        [5, 6],
    ]


@pytest.mark.parametrize(
    "chosen",
    [
        "30\n10\n",
        "30, 10\n",
        "30 val\n20 train\n10 val\n",
        "id,use\n30,val\n20,train\n10,val\n",
        "id,mask\n30,True\n20,False\n10,True\n",
        "id,train,val\n30,0,1\n20,1,0\n10,0,1\n",
        "id,split\n30,Val\n20,train\n10,val\n",
        "id,split\n30,valid\n20,train\n10,val\n",
        "id,split\n30,cal\n20,val\n10,cal\n",
        "id,mask\n30,1\n20,\n10,1\n",
        "id,train,val\n30,0,1\n20,1,\n10,0,1\n",
        "paper,is_train,is_val\n30,no,Yes\n20,yes,no\n10,no,yes\n",
        "val\n30\n10\n",
        "id,label,score\n30,dog,0.5\n10,dog,0.5\n",
        "test\n30\n10\n",
        "train,val\n20,30\n,10\n",
        "train,val\n20,30\n40,10\n",
    ],
)
def test_node_sets(load, chosen):
    assert load(logits=LOGITS, calibration=chosen).calibration.tolist() == [0, 2]


def test_features_whose_names_differ_only_in_their_letter_keep_their_values(load):
    features = "id,x1,v1\n10,1,2\n20,3,4\n30,5,6\n"
    layout = load(logits=LOGITS, features=features).layout
    swapped = "id,v1,x1\n10,2,1\n20,4,3\n30,6,5\n"
    for later, fitted in ((swapped, layout), (features, Layout(feature_columns=["1", "1"]))):
        data = load(logits=LOGITS, features=later, fitted=fitted)
        assert data.graph.features.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_shuffled_features_under_a_fresh_index(load):
    table = pd.DataFrame({"a": [1.5, 2.5, 3.5]}).iloc[[2, 0, 1]]
    data = load(logits=BARE, features=table.reset_index().to_csv())
    assert data.graph.features.tolist() == [[1.5], [2.5], [3.5]]
    with pytest.raises(InputError, match="'paper' has whole numbers that never repeat"):
        load(logits=BARE, features=table.reset_index(names="paper").to_csv())


def test_a_single_column_that_is_named_for_the_first_class_is_refused(load):
    files = {"probs": "p_cat\n0.75\n0.25\n", "labels": "label\ncat\ndog\n"}
    assert load(**files, class_names=["dog", "cat"]).labels.tolist() == [1, 0]
    with pytest.raises(InputError, match="second class, 'dog'"):
        load(**files, class_names=["cat", "dog"])


def test_ids_keep_their_zeros_and_their_size(load):
    assert load(edges="a,b\n007,7\n7,8\n").nodes.ids.to_pylist() == ["007", "7", "8"]
    assert load(edges=f"0 {10**12}\n5 0\n").graph.num_nodes == 3
    assert load(edges=f"0 {10**30}\n5 0\n").nodes.ids.to_pylist() == ["0", str(10**30), "5"]


def test_accents_match_in_either_unicode_form(load):
    data = load(logits="id,a,b\nzo\u00eb,0.5,1.5\n", labels="id,label\nzoe\u0308,b\n")
    assert (data.nodes.name(0), data.labels.tolist()) == ("zo\u00eb", [1])


def test_several_labels_per_item(load):
    data = load(logits=LOGITS, labels="id,dog,cat\n10,1,0\n20,,1\n", multilabel=True)
    assert data.labels.tolist() == [[0, 1], [1, -1], [-1, -1]]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"edges": "10,20\n20,40\n"}, "node 40 is not among the 3 nodes"),
        ({"train": "10 20\n30 20\n"}, "one column of ids"),
        ({"train": "id,train\n10,1\n20,maybe\n30,0\n"}, "'maybe', but a mask"),
        ({"test": "train,val\n10,20\n30,\n"}, "none is called 'test'"),
        ({"test": "id,train,val\n10,yes,no\n20,no,yes\n30,no,no\n"}, "none is called 'test'"),
        ({"labels": "0\n1\n1\n"}, "it has no ids"),
        ({"labels": "id,label\n10,emu\n"}, "'emu' is none of the classes"),
        ({"labels": "id,label\n10,cat\n10,dog\n"}, "id 10 occurs 2 times"),
        ({"labels": "id,cat,dog\n10,1,0\n20,0,1\n"}, "one-hot"),
        ({"labels": "id,label\n10,cat\n", "train": "10\n30\n"}, "node 30 has no label"),
        ({"features": "id,a\n10,0.5\n20,1.5\n"}, "no row for 1 of the 3 nodes.*30"),
        ({"train": "10\n20\n", "calibration": "20\n30\n"}, "overlap in 1 node"),
    ],
)
def test_files_that_do_not_fit_together(load, files, cause):
    with pytest.raises(InputError, match=cause):
        load(logits=LOGITS, **files)


@pytest.mark.parametrize(
    ("edges", "labels", "separator", "header"),
    [
        ("lastfm_asia/lastfm_asia_edges.csv", "lastfm_asia/lastfm_asia_target.csv", ",", 0),
        ("airports_usa/usa-airports.edgelist", "airports_usa/labels-usa-airports.txt", " ", None),
    ],
)
def test_published_graphs_agree_with_pandas_and_networkx(data_dir, edges, labels, separator, header):
    edges, labels = data_dir / "raw" / edges, data_dir / "raw" / labels
    data = load_inputs(edges=edges, labels=labels)
    ids = data.nodes.ids.to_numpy()
    expected = nx.Graph(pd.read_csv(edges, sep=separator, header=header).values.tolist())
    expected.add_edges_from(zip(ids, ids, strict=True))
    assert set(map(tuple, ids[data.graph.edge_index].T.tolist())) == set(expected.to_directed().edges)
    assert dict(zip(ids, data.labels.tolist(), strict=True)) == dict(
        pd.read_csv(labels, sep=separator).values
    )
