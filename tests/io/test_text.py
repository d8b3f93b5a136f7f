"""Text files as people save them give the clean result, or a message that names the cause."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calkit import CalibrationWarning, InputError

LOGITS = "id,cat,dog\nann,1.5,-0.25\nbob,0.5,2.25\ncy,-1.5,0.75\ndan,0.125,0.25\n"
FILES = {
    "logits": LOGITS,
    "labels": "id,label\ncy,dog\nann,cat\ndan,cat\nbob,dog\n",
    "edges": "source,target\nann,bob\nbob,cy\ncy,ann\ndan,cy\n",
    "features": "id,age,size\ndan,4.5,1\ncy,3.5,1\nbob,2.5,0\nann,1.5,0\n",
    "calibration": "id\nbob\ndan\n",
}
VALUES = [[1.5, -0.25], [0.5, 2.25], [-1.5, 0.75], [0.125, 0.25]]
EDGES = {(0, 1), (1, 2), (2, 0), (3, 2)}


def edges_of(data):
    return {(source, target) for source, target in data.graph.edge_index.T.tolist() if source != target}


def in_header(change):
    return lambda text: re.sub(r"\A.*", lambda header: change(header[0]), text)


def with_index(text):
    return "".join(f"{row - 1 if row else ''},{line}\n" for row, line in enumerate(text.splitlines()))


def padding(text):
    return "," * text.split("\n")[0].count(",")


SPELLINGS = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "spaces": lambda text: text.replace(",", " "),
    "aligned": lambda text: re.sub(r"[^,\n]+,?", lambda cell: cell[0].strip(",").rjust(9), text),
    "padded": lambda text: text.replace(",", " , "),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2),
    "no last line end": str.rstrip,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n  \n", 2) + "\n\n",
    "rows of separators": lambda text: text + padding(text) + "\n",
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "header case": in_header(lambda line: re.sub("id|label|source|target", lambda w: w[0].upper(), line)),
    "title": lambda text: "Export of 3 May\n\n" + text,
    "padded title": lambda text: f"Export{padding(text)}\n{padding(text)}\n{text}",
    "comments": lambda text: "# by me, today\n% 4 rows\n" + text.replace("\n", "\n# a, b, c, d\n", 2),
    "pandas index": with_index,
    "column order": lambda text: "".join(
        ",".join(np.roll(line.split(","), -1)) + "\n" for line in text.split()
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_reader_gives_the_clean_result(load, spelling):
    data = load(**{role: SPELLINGS[spelling](text) for role, text in FILES.items()}, directed=True)
    assert data.nodes.ids.to_pylist() == ["ann", "bob", "cy", "dan"]
    assert data.class_names == ["cat", "dog"]
    assert data.logits.tolist() == VALUES
    assert data.labels.tolist() == [0, 1, 1, 0]
    assert data.calibration.tolist() == [1, 3]
    assert data.graph.features.tolist() == [[1.5, 0], [2.5, 0], [3.5, 1], [4.5, 1]]
    assert edges_of(data) == EDGES


@pytest.mark.parametrize(
    "edges",
    [
        "0,1\n1,2\n2,0\n3,2\n",
        "0 1\n1 2\n2 0\n3 2\n",
        "0 1 0.5\n1 2 0.1\n2 0 1.5\n3 2 1\n",
        "0 1 {}\n1 2 {'weight': 2, 'kind': 'a'}\n2 0 {}\n3 2 {}\n",
        "# Nodes: 4, edges: 4\n# FromNodeId\tToNodeId\n0\t1\n1\t2\n2\t0\n3\t2\n",
        "My own edges\n0 1\n1 2\n2 0\n3 2\n",
        "0.0e+00 1.0e+00\n1.0e+00 2.0e+00\n2.0e+00 0.0e+00\n3.0e+00 2.0e+00\n",
        "0 1 2 3 3\n1 2 0 2 2\n",
        ",0,1\n0,0,1\n1,1,2\n2,2,0\n3,3,2\n",
        ":START_ID,:END_ID,:TYPE\n0,1,A\n1,2,A\n2,0,B\n3,2,A\n",
        "year:int,:END_ID(Paper),:START_ID(Paper)\n9,1,0\n9,2,1\n9,0,2\n9,2,3\n",
        "Source,Target,Type,Id,Label\n0,1,Directed,0,\n1,2,Directed,1,\n2,0,Directed,2,\n3,2,Directed,3,\n",
        "u,v,weight\n0,1,4\n1,2,4\n2,0,1\n3,2,1\n",
    ],
)
def test_edge_lists_keep_their_first_edge(load, edges):
    assert edges_of(load(edges=edges, directed=True)) == EDGES


@pytest.mark.parametrize("others", [{}, {"logits": LOGITS}])
def test_a_first_edge_of_names_is_no_header(load, others):
    assert edges_of(load(edges="dan cy\nann bob\nbob cy\ncy ann\n", directed=True, **others)) == EDGES


def test_a_header_stays_one_where_a_node_has_its_name(load):
    assert load(edges="source,target\naim,target\naim,goal\n").nodes.ids.to_pylist() == [
        "aim",
        "goal",
        "target",
    ]


def test_a_first_edge_whose_names_return_far_below_is_no_header(load):
    data = load(edges="ann,bob\n" + "cy,dan\n" * 150_000 + "bob,cy\n", directed=True)
    assert edges_of(data) == {(0, 1), (2, 3), (1, 2)}


def test_a_long_table_with_text_over_several_lines(load):
    table = pd.DataFrame({"id": range(3000), "a": 0.5, "b": 1.5, "abstract": "one, two\n" * 40})
    assert load(logits=table.to_csv(index=False)).logits.tolist() == [[0.5, 1.5]] * 3000


@pytest.mark.parametrize("edges", ["", "source,target\n", "# nothing\n"])
def test_an_empty_edge_list_warns(load, edges):
    with pytest.warns(CalibrationWarning, match="no edges"):
        assert edges_of(load(logits=LOGITS, edges=edges)) == set()
    with pytest.warns(CalibrationWarning), pytest.raises(InputError, match="no other file"):
        load(edges=edges)


def test_edges_are_undirected_by_default(load):
    assert edges_of(load(edges=FILES["edges"])) == EDGES | {(b, a) for a, b in EDGES}


@pytest.mark.parametrize(
    "logits",
    [
        "7,1.5,-0.25\n8,0.5,2.25\n9,-1.5,0.75\n10,0.125,0.25\n",
        "paper,a,b\n7,1.5,-0.25\n8,0.5,2.25\n9,-1.5,0.75\n10,0.125,0.25\n",
        "id,label,a,b\n7,0,1.5,-0.25\n8,1,0.5,2.25\n9,1,-1.5,0.75\n10,0,0.125,0.25\n",
        pd.DataFrame(VALUES).to_csv(),
        pd.DataFrame(VALUES).reset_index().to_csv(),
    ],
)
def test_ids_and_labels_never_become_logits(load, logits):
    assert load(logits=logits).logits.tolist() == VALUES


@pytest.mark.parametrize(
    ("role", "text", "cause"),
    [
        ("edges", "0,1\n1,2\n2,0,1\n3,2\n", "'2,0,1' does not have as many fields"),
        ("edges", "0,1\n1,2\n3,2\n2,0,1\n", "'2,0,1' does not have as many fields"),
        ("edges", "0 1\n1 2\n2\n3 2\n", "'2' does not have as many fields"),
        ("edges", "0\n1,2\n2,0\n", "'0' does not have as many fields"),
        ("edges", "0,1\n" * 30_000 + "1,2,3\n" + "0,1\n" * 30_000, "'1,2,3' does not have as many fields"),
        ("edges", "a,b\n0,1\n1,\n", "empty cell"),
        ("edges", "a,b\nann,bob\nbob,cy\n", "may be a header or data"),
        ("edges", "0,1,1\n1,0,0\n1,0,0\n", "unclear which"),
        ("logits", "", "no rows"),
        ("logits", "0,5;1,5\n0,25;-1,5\n", "decimal commas"),
        ("logits", "z\n0,5\n0,25\n1,5\n", "'z' does not have as many fields"),
        ("logits", "id;a;b\nx;1,250;0\ny;980;0\n", "decimals or thousands"),
        ("logits", LOGITS.replace("0.75", "ca. 1"), "'ca. 1' in data row 3"),
        ("logits", LOGITS.replace("0.75", ""), "node 'cy' has an empty cell"),
        ("logits", LOGITS.replace("bob", '"bob'), "quote"),
        ("logits", LOGITS.replace("bob", "ann"), "'ann' occurs 2 times"),
        ("logits", LOGITS + "Total,1.5,3\n", "totals"),
        ("logits", "a,b,fold\n.5,.1,1\n.4,.2,2\n.3,.3,1\n.2,.4,2\n", "'fold' has only whole numbers"),
        ("logits", LOGITS.replace("cy", "Zoë").encode("cp1252"), "line 4 is not UTF-8"),
        ("logits", "id,a,b\n", "no rows"),
        ("logits", "logit_a,logit_b,prob_a,prob_b\n.5,.5,.5,.5\n", "'logit_a', 'prob_a' stand for the same"),
        ("edges", "0,1\n" * 200_000 + "1,2,3\n0,1\n", "'1,2,3' does not have as many fields"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_doubtful_file_is_refused_with_its_name_and_the_cause(load, role, text, cause):
    with pytest.raises(InputError, match=f"{role}.csv: .*{re.escape(cause)}"):
        load(**{role: text})


def test_numbered_columns_are_a_header_with_a_warning_where_they_could_be_data(load):
    assert len(load(logits="0,1,2\n0.5,1.5,2.5\n").logits) == 1
    assert len(load(probs="0,1\n0.5,0.5\n1,0\n").probs) == 3
    with pytest.warns(CalibrationWarning, match="header"):
        assert load(logits=pd.DataFrame(VALUES).to_csv(index=False)).logits.tolist() == VALUES


def test_the_name_of_the_temporary_folder_does_not_matter(load, tmp_path, monkeypatch):
    (tmp_path / "user=bob's [1]").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "user=bob's [1]"))
    assert load(edges="0,1\n1,2\n").graph.num_nodes == 3 and load(logits=LOGITS).logits.tolist() == VALUES


def test_compressed_text(load):
    assert load(".csv.gz", logits=gzip.compress(LOGITS.encode())).logits.tolist() == VALUES
    with pytest.raises(InputError, match="damaged"):
        load(".csv.gz", logits=gzip.compress(LOGITS.encode())[:-9])


def test_a_list_of_labels_may_have_spaces_and_hashes(load):
    logits = "C#,Neural Networks\n1.5,0.5\n0.5,1.5\n0.5,2.5\n"
    assert load(logits=logits, labels="C#\nNeural Networks\nNeural Networks\n").labels.tolist() == [0, 1, 1]


IDS = st.lists(st.text("ab é,;'\"#=|字07", min_size=1).map(lambda text: f"n{text}x"), min_size=2, unique=True)


@given(ids=IDS | st.lists(st.integers(-(2**62), 2**62), min_size=2, unique=True), sep=st.sampled_from(",;\t"))
def test_what_pandas_writes_is_read_back(load, ids, sep):
    values = np.random.default_rng(0).normal(size=(len(ids), 3))
    data = load(logits=pd.DataFrame(values, pd.Index(ids, name="id"), list("abc")).to_csv(sep=sep))
    assert [data.nodes.name(node) for node in data.row_order] == ids
    assert torch.equal(data.logits[data.row_order], torch.from_numpy(values))
