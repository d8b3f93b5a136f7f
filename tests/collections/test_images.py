import shutil
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import calkit
from calkit.collections import landmark_graph, load_collection, node_features, read_celeba
from calkit.shifts import make_trial

FACES = [f"{number:06}.jpg" for number in range(1, 13)]
FIVE = [69, 109, 106, 113, 77, 142, 73, 152, 108, 154]


@pytest.fixture
def celeba(tmp_path):
    """Twelve faces in the published layout. A pixel's grey is its row plus its face's number."""
    root = tmp_path / "CelebA"
    for folder in ("Anno", "Eval", "Img/img_align_celeba"):
        (root / folder).mkdir(parents=True)
    for number, face in enumerate(FACES):
        pixels = np.broadcast_to(np.arange(218, dtype=np.uint8)[:, None, None] + number, (218, 178, 3))
        Image.fromarray(pixels.copy()).save(root / "Img/img_align_celeba" / face, quality=100)

    def write(name, header, rows, pattern):
        lines = [
            face + " " + " ".join(map(pattern.format, row)) for face, row in zip(FACES, rows, strict=True)
        ]
        (root / name).write_bytes("\r\n".join([*header, *lines, ""]).encode())

    attributes = [[1 if (face + label) % 3 else -1 for label in range(40)] for face in range(12)]
    write("Anno/list_attr_celeba.txt", ["12", "".join(f"Trait_{i} " for i in range(40))], attributes, "{:2}")
    parts = ["lefteye", "righteye", "nose", "leftmouth", "rightmouth"]
    write(
        "Anno/list_landmarks_align_celeba.txt",
        ["12", " ".join(f"{p}_x {p}_y" for p in parts)],
        [FIVE] * 12,
        "{:<4}",
    )
    write(
        "Anno/list_landmarks_68.txt",
        ["12", "x y"],
        np.random.default_rng(0).integers(178, size=(12, 136)),
        "{}",
    )
    write("Eval/list_eval_partition.txt", [], [[0]] * 6 + [[1]] * 3 + [[2]] * 3, "{}")
    return root


@given(st.integers(0, 10**6), st.integers(3, 9))
def test_edges_are_the_sides_of_triangles_with_empty_circles(seed, count):
    points = np.random.default_rng(seed).uniform(0, 9, (count, 2))
    lifted = np.column_stack([points, np.ones(count)])
    expected = set()
    for corners in map(list, combinations(range(count), 3)):
        plane = np.linalg.solve(lifted[corners], (points[corners] ** 2).sum(1))
        if ((points**2).sum(1) >= lifted @ plane - 1e-7).all():
            expected |= {(a, b) for a in corners for b in corners if a != b}
    edges, _ = landmark_graph(np.zeros((10, 10)), points)
    assert sorted(map(tuple, edges.T.tolist())) == sorted(expected)


@pytest.mark.parametrize(
    ("points", "edges"),
    [([[1, 1]], 0), ([[0, 0], [2, 2], [1, 1]], 4), ([[0, 0], [0, 3], [9, -2], [0, 3]], 8)],
)
def test_degenerate_landmarks(points, edges):
    assert landmark_graph(np.ones((4, 4)), points)[0].shape == (2, edges)


def test_celeba_has_none_of_the_released_faults(celeba, edge_set):
    graphs = load_collection(celeba)
    assert (len(graphs), graphs.classes, graphs.class_names[39]) == (12, 40, "Trait_39")
    assert graphs.labels[1, :3].tolist() == [1, 1, 0]
    assert [part.tolist() for part in graphs.partition] == [[0, 1, 2, 3, 4, 5], [6, 7, 8], [9, 10, 11]]
    # Rows are not swapped with columns, and greys above 127 do not wrap.
    greys = 255 * node_features(graphs.graph).view(12, 5)
    torch.testing.assert_close(
        greys, torch.tensor(FIVE[1::2]) + torch.arange(12.0)[:, None], atol=1.5, rtol=0
    )
    assert edge_set(graphs.graph) == {(b, a) for a, b in edge_set(graphs.graph)} != set()


@pytest.mark.parametrize(("path", "own", "other"), [("", 5, 68), ("Anno/list_landmarks_68.txt", 68, 5)])
def test_the_resolution_shift_goes_both_ways(celeba, path, own, other):
    graphs = load_collection(celeba / path)
    trial = make_trial(graphs, ["resolution"], seed=0)
    shifted, items = trial.shifted["resolution"]
    assert trial.split is graphs.partition and set(graphs.sizes.tolist()) == {own}
    assert shifted.sizes[items].tolist() == [other] * 3 and torch.equal(
        shifted.labels[items], graphs.labels[9:]
    )


def test_a_face_without_fine_landmarks_is_left_out(celeba):
    path = celeba / "Anno/list_landmarks_68.txt"
    lines = path.read_text().splitlines()
    path.write_text("\n".join(["11", lines[1], *lines[3:]]))
    with pytest.warns(calkit.CalibrationWarning, match="lacks 1 of 12"):
        graphs = read_celeba(celeba)
    assert len(graphs) == len(graphs.other_resolution) == 11 and graphs.labels[0, :3].tolist() == [1, 1, 0]


def test_torchvisions_layout_with_zipped_images(celeba, tmp_path):
    flat = tmp_path / "flat"
    shutil.make_archive(str(flat / "img_align_celeba"), "zip", celeba / "Img")
    for path in celeba.glob("*/list_*.txt"):
        if "68" not in path.name:
            shutil.copy(path, flat)
    graphs = read_celeba(flat)
    assert torch.equal(node_features(graphs.graph), node_features(read_celeba(celeba).graph))
    with pytest.raises(calkit.InputError, match="two resolutions"):
        make_trial(graphs, ["resolution"], seed=0)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("Anno/list_attr_celeba.txt", lambda data: data.replace(b"-1", b" 0", 1), "1 or -1"),
        ("Anno/list_attr_celeba.txt", lambda data: data[: data.index(b"000012")], "11 lines"),
        (
            "Eval/list_eval_partition.txt",
            lambda data: data.replace(b"000003", b"000099"),
            "no line for 000003",
        ),
        ("Img/img_align_celeba/000002.jpg", lambda data: data[:50], "000002.jpg"),
    ],
)
def test_broken_celeba_files(celeba, name, damage, message):
    (celeba / name).write_bytes(damage((celeba / name).read_bytes()))
    with pytest.raises(calkit.InputError, match=message):
        read_celeba(celeba)


@pytest.mark.slow
@pytest.mark.pyg(layers=False)
def test_the_abstracts_experiment_runs(celeba, cli, tmp_path):
    options = ["--shift", "resolution", "--loss", "maxent", "-c", "ts", "--protocol", "paper", "--runs", 1]
    done = cli("run", "--dataset", celeba, *options, "--epochs", 2, "--out", tmp_path / "out")
    assert done.status == 0 and "resolution" in done.out, done.err


@pytest.mark.slow
def test_digits_come_at_two_resolutions():
    coarse = load_collection("digits")
    fine = coarse.other_resolution
    assert (len(coarse), coarse.classes) == (1797, 10) and torch.equal(coarse.labels, fine.labels)
    assert (set(coarse.sizes.tolist()), set(fine.sizes.tolist())) == ({16}, {48})
    assert len(node_features(fine.subset([5]).graph).unique(dim=0)) == 48
