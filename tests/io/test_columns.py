"""Nothing is dropped or reinterpreted in silence, and naming columns settles every doubt."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calkit import CalibrationWarning, InputError
from calkit.io import FileSpec, load_inputs

LOGITS = "id,cat,dog\n30,0.5,1.5\n10,2.5,0.5\n20,0.5,0.75\n"
BARE = "2.5,0.5\n0.5,0.75\n0.5,1.5\n"


def test_the_syntax_keeps_odd_paths_and_names(tmp_path):
    windows = FileSpec.parse(
        r'C:\data\a,b=c.csv::"Emu, large",:END_ID,use=a=b, id=new id,skip=#,skip=it' + "'s"
    )
    assert (str(windows.path), windows.id) == (r"C:\data\a,b=c.csv", "new id")
    assert (windows.use, windows.skip) == (["Emu, large", ":END_ID", "a=b"], ["#", "it's"])
    (odd := tmp_path / "a::b.csv").touch()
    assert (FileSpec.parse(odd), FileSpec.parse(f"{odd}::x::y")) == (FileSpec(odd), FileSpec(odd, ["x::y"]))


@pytest.mark.parametrize(
    "setting",
    ["ids=a", "id=a,id=b", "header=maybe", "emu", "id=emu", "skip=emu", "path=a", "value=1", "unknown=0"],
)
def test_a_wrong_setting_is_refused(load, setting):
    with pytest.raises(InputError, match=r"logits\.csv"):
        load(logits=(LOGITS, setting))


@pytest.mark.parametrize(
    ("role", "text", "cause", "setting", "expected"),
    [
        (
            "features",
            "id,x,y\n10,.5,1\n20,.5,0\n30,.5,1\n",
            "'y' is named like",
            "*",
            [[0.5, 1], [0.5, 0], [0.5, 1]],
        ),
        ("features", "id,x,y\n10,.5,1\n20,.5,0\n30,.5,1\n", "skip=y", "skip=y", [[0.5]] * 3),
        ("features", "row,id,x\n0,10,.5\n1,20,.5\n2,30,.5\n", "'row'.*an index", "skip=row", [[0.5]] * 3),
        ("labels", "id,mature,new_id\n1,1,30\n2,0,10\n3,1,20\n", "id=COLUMN", "mature,id=new_id", [0, 1, 1]),
        ("labels", "id,views,mature\n30,7,1\n10,9,0\n20,7,1\n", "'views', 'mature'", "mature", [0, 1, 1]),
        ("labels", "id,y,class\n30,0,1\n10,1,0\n20,0,1\n", "'y', 'class'", "class", [0, 1, 1]),
        ("labels", "id,label\n10,cat\n20,NA\n30,?\n", r"unknown=\?", "unknown=NA,unknown=?", [0, -1, -1]),
        ("labels", "id,label\n10,0\n20,NA\n30,1\n", "unknown=NA", "unknown=NA", [0, -1, 1]),
        ("labels", "id,label\n10,-1\n20,+1\n30,+1\n", "--classes=-1,1", "unknown=-1", [-1, 1, 1]),
        ("calibration", "id,split\n10,val\n20,dev\n30,test\n", "'dev'", "value=val,value=dev", [0, 1]),
        ("calibration", "id,fold\n30,2\n20,1\n10,2\n", "'fold'", "fold,value=2", [0, 2]),
        ("calibration", "id,fold\n30,2\n10,2\n", "FILE::id", "id", [0, 2]),
        ("calibration", "id,a,b\n10,val,test\n20,test,val\n", "'a', 'b'", "b", [1]),
        ("edges", "a,b,c\n1,10,20\n2,20,30\n", "SOURCE,TARGET", "c,b", [[1, 1, 0], [0, 1, 1], [0, 0, 1]]),
        (
            "edges",
            ":START_ID(A),:END_ID(B)\n10,20\n",
            "unclear",
            ":S*,:E*",
            [[1, 0, 0], [1, 1, 0], [0, 0, 1]],
        ),
    ],
)
def test_a_doubt_is_named_and_a_setting_settles_it(load, role, text, cause, setting, expected):
    with pytest.raises(InputError, match=cause):
        load(logits=LOGITS, **{role: text})
    data = load(logits=LOGITS, **{role: (text, setting)}, directed=True)
    if role in ("features", "edges"):
        assert (
            data.graph.features if role == "features" else data.graph.adjacency.to_dense()
        ).tolist() == expected
    else:
        assert getattr(data, role).tolist() == expected


def test_the_user_says_whether_there_is_a_header(load):
    text = "a,b\nann,bob\nbob,cy\n"
    assert [len(load(edges=(text, f"header={word}")).nodes) for word in ("yes", "no")] == [3, 5]
    assert load(logits=("5 0.5 7 1.5\n", "2,4,id=3")).nodes.ids.to_pylist() == [7]


@pytest.mark.parametrize("name", ["Unnamed: 0", "Unnamed: 0.1", "index", "level_0", "row", "#", "old_id"])
def test_an_old_index_never_becomes_a_feature(load, name):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.permutation(40), "id": np.arange(40) + 100, "noise": rng.random(40)})
    try:
        assert load(features=table.to_csv()).graph.num_features == 1
    except InputError as error:
        assert name in ("row", "#", "old_id") and repr(name) in str(error)


def test_columns_with_names_of_punctuation_are_features(load):
    assert load(features="id,#,*,%\n1,4,5,6\n2,4,7,8\n").graph.features.tolist() == [[4, 5, 6], [4, 7, 8]]


def test_what_is_left_out_is_reported(load):
    with pytest.warns(CalibrationWarning, match="'town' is text"):
        data = load(features="id,a,label,town\n1,0.5,0,Ulm\n2,1.5,1,Rom\n")
    assert "used 'a'; left out 'label', 'town'" in data.summary[0]


def test_the_column_of_labels_is_no_feature_in_any_file(load):
    text = "id,mature,views\n10,1,7\n20,0,7\n30,1,9\n"
    for features in (text, (text, "*")):
        assert load(labels=(text, "mature"), features=features).graph.features.tolist() == [[7], [7], [9]]


def test_a_word_is_a_class(load):
    labels = "label\nEU\nNA\nAS\n"
    assert load(logits="EU,NA,AS\n" + "0.5,1.5,0.5\n" * 3, labels=labels).labels.tolist() == [0, 1, 2]
    with pytest.warns(CalibrationWarning, match="unknown=NA"):
        assert load(labels=labels).class_names == ["AS", "EU", "NA"]


def test_minus_one_is_a_class_where_the_classes_say_so(load):
    labels = "label\n-1\n+1\n+1\n"
    assert load(logits=BARE, labels=labels, class_names=["-1", "1"]).labels.tolist() == [0, 1, 1]
    with pytest.raises(InputError, match="-1 may be a class"):
        load(logits=LOGITS, labels="id,cat,dog\n10,-1,1\n", multilabel=True)
    assert load(logits=LOGITS, labels="id,cat,dog\n10,-100,1\n", multilabel=True).labels[0].tolist() == [
        -1,
        1,
    ]


def test_classes_may_start_with_the_word_class(load):
    first = load(logits="Class A,Class B\n" + BARE, labels="label\nClass A\nClass B\nClass B\n")
    assert (first.class_names, first.labels.tolist()) == (["Class A", "Class B"], [0, 1, 1])
    for header in ("Class B,Class A", "p_Class B,p_Class A"):
        assert load(logits=header + "\n1.5,0.5\n", fitted=first.layout).logits.tolist() == [[0.5, 1.5]]


def test_the_node_tables_of_neo4j_and_gephi(load):
    text = "name:string,personId:ID(Person),age:float,:LABEL\nBo,20,1.5,dog\nAl,10,2.5,cat\n"
    assert load(logits=LOGITS, labels=text).labels.tolist() == [0, 1, -1]
    gephi = "Id,Label,modularity_class\n" + "".join(f"{i},Node {i},{i % 2}\n" for i in range(12))
    with pytest.raises(InputError, match="no label occurs twice"):
        load(labels=gephi)
    assert load(labels=(gephi, "modularity_class")).labels.tolist() == [0, 1] * 6


def test_weights_and_groups_follow_their_ids(load):
    text = "region,id,weight\nNA,30,2.5\nEU,10,\n"
    data = load(logits=LOGITS, weights=text, groups=(text, "region"))
    np.testing.assert_array_equal(data.weights, [np.nan, np.nan, 2.5])
    assert data.groups.tolist() == ["EU", "", "NA"]
    assert load(logits=BARE, weights="1\n0\n3\n").weights.tolist() == [1, 0, 3]
    for wrong in ("-1", "inf", "heavy"):
        with pytest.raises(InputError, match="data row 1"):
            load(logits=LOGITS, weights=f"id,weight\n10,{wrong}\n20,1\n")


NAMES = [
    "a",
    "B c",
    "x",
    "y",
    "size",
    "#",
    "*",
    "é,",
    "class",
    "index",
    "name",
    "key",
    "p_1",
    "set",
    "team_id",
    "7",
]
WRITERS = {
    ".csv": lambda table, path, index: table.to_csv(path, index=index),
    ".tsv": lambda table, path, index: table.to_csv(path, index=index, sep="\t"),
    ".parquet": lambda table, path, index: table.to_parquet(path, index=index),
    ".jsonl": lambda table, path, index: table.to_json(path, orient="records", lines=True),
}


@settings(max_examples=120)
@given(
    names=st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True),
    id_name=st.sampled_from(["id", "Node ID", "paper", "nid"]),
    old_index=st.sampled_from([None, "Unnamed: 0", "level_0", "row"]),
    suffix=st.sampled_from(list(WRITERS)),
    seed=st.integers(0, 10**6),
)
def test_a_random_table_is_read_exactly_or_refused(tmp_path, names, id_name, old_index, suffix, seed):
    rng, rows, path = np.random.default_rng(seed), 14, tmp_path / f"table{suffix}"
    ids = rng.permutation(rows) * rng.choice([1, 7]) + rng.choice([0, 1, 2**55])
    ids = ids.tolist() if rng.random() < 0.5 else [f"n{number}" for number in ids]
    values = pd.DataFrame({name: rng.integers(1, 9, rows) * rng.choice([1, 0.125]).item() for name in names})
    table = values.assign(**{id_name: ids}, **({old_index: rng.permutation(rows)} if old_index else {}))
    table = table[rng.permutation(table.columns)]
    WRITERS[suffix](table, path, bool(rng.integers(2)))
    used = [name for name in table.columns if name in names]
    named = f"{path}::id={id_name}," + ",".join(f'"{name}"' for name in used)
    for file in (path, named):
        try:
            data = load_inputs(features=file)
        except InputError:
            assert file is path
            continue
        assert (data.nodes.ids.to_pylist(), data.layout.feature_columns) == (sorted(ids), used)
        assert data.graph.features.tolist() == values[used].to_numpy()[np.argsort(ids)].tolist()
