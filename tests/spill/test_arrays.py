"""Arrays in files hold what arrays in memory hold."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from spilling import spilling

import calkit
from calkit import spill
from calkit.utils.files import blaming

OPERATIONS = {
    "zeros": lambda x, rows: torch.zeros_like(x),
    "full": lambda x, rows: x.new_full((3000,), 7),
    "ones": lambda x, rows: torch.ones(3000, dtype=torch.bool).repeat(2),
    "double": lambda x, rows: x.T.double(),
    "broadcast": lambda x, rows: x[:, :1] * x[0].double() + 2,
    "mixed types": lambda x, rows: rows.int()[:, None] == rows[:8],
    "where": lambda x, rows: x.where(x > 0, 1),
    "masked": lambda x, rows: x.masked_fill(x > 0, 3),
    "softmax": lambda x, rows: x.log_softmax(1),
    "sort": lambda x, rows: x.sort(1, descending=True).values,
    "topk": lambda x, rows: x.topk(2).indices,
    "max": lambda x, rows: x.max(1, keepdim=True).indices,
    "cat": lambda x, rows: torch.cat([x, x[:, :1]], 1),
    "index": lambda x, rows: x[rows],
    "index_put": lambda x, rows: x.index_put((rows[:1],), x[1]),
    "repeats": lambda x, rows: torch.repeat_interleave(rows % 3, output_size=int((rows % 3).sum())),
    "product": lambda x, rows: x @ x[:6].T,
    "draws": lambda x, rows: torch.randint(4, (3000,), generator=torch.Generator().manual_seed(0)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_large_result_lies_in_a_file_and_is_the_same(name, tmp_path):
    draws = torch.Generator().manual_seed(0)
    inputs = torch.randn(1000, 6, generator=draws), torch.randint(1000, (1000,), generator=draws)
    with spilling(tmp_path) as folder:
        result = OPERATIONS[name](*inputs)
        assert folder.start_of(result.data_ptr()) is not None
        assert folder.start_of((inputs[0][:5] + 1).data_ptr()) is None
    torch.testing.assert_close(result, OPERATIONS[name](*inputs))


def test_a_file_is_not_used_again_while_a_view_lives(tmp_path):
    with spilling(tmp_path) as folder:
        view = torch.ones(5000)[10:20].numpy()
        for _ in range(20):
            torch.zeros(5000)
        assert view.sum() == 10 and len(list(folder.scratch.iterdir())) == 2


@settings(max_examples=8)
@given(seed=st.integers(0, 99), undirected=st.booleans(), loops=st.booleans())
def test_a_weighted_graph_by_blocks_is_the_dense_sum(tmp_path, seed, undirected, loops):
    draws, nodes = np.random.default_rng(seed), 150
    edges, weights = draws.integers(nodes - 9, size=(2, 7000)), draws.integers(4, size=7000) / 4
    dense = np.zeros((nodes, nodes))
    np.add.at(dense, tuple(edges[::-1]), weights)
    dense = np.maximum(dense, dense.T) if undirected else dense
    with spilling(tmp_path):
        graph = calkit.Graph(edges, nodes, weights=weights, undirected=undirected, self_loops=loops)
        found, transposed = graph.adjacency.to_dense(), graph.adjacency.T.to_dense()
    heaviest = (dense - np.diag(dense.diagonal())).max(1)
    assert graph.usual_weight == np.quantile(heaviest[heaviest > 0], 0.5, method="higher")
    expected = dense / graph.usual_weight + loops * np.diag(dense.diagonal() == 0)
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    np.testing.assert_allclose(transposed, expected.T, rtol=1e-6)


def test_a_step_is_found_again_only_for_the_same_job_and_inputs(tmp_path):
    def run(job, value, result):
        with pytest.raises(KeyboardInterrupt), spilling(tmp_path, job):
            found = spill.resumed("step", [torch.tensor(value)], lambda: torch.tensor([result])).item()
            raise KeyboardInterrupt
        return found

    assert [run("a", 1, 10), run("a", 1, 20), run("a", 2, 30), run("b", 1, 40), run("a", 1, 50)] == [
        10,
        10,
        30,
        40,
        50,
    ]


def test_the_folder_is_private_and_spares_other_files(tmp_path):
    with spilling(tmp_path) as folder:
        assert folder.path.stat().st_mode & 0o777 == 0o700
        (folder.path / "notes.txt").write_text("mine")
        with pytest.raises(calkit.InputError, match="Another job"), spilling(tmp_path):
            pass
        assert folder.scratch.exists()
    assert [path.name for path in folder.path.iterdir()] == ["notes.txt"]
    folder.path.chmod(0o755)
    with pytest.raises(calkit.InputError, match="not a private folder"), spilling(tmp_path):
        pass


def test_a_full_disk_is_one_error_that_keeps_the_steps(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.posix_fallocate", refuse, raising=False)
    with (
        pytest.raises(calkit.InputError, match="No space left"),
        spilling(tmp_path) as folder,
        blaming("edges"),
    ):
        torch.zeros(5000)
    assert folder.steps.exists() and not folder.scratch.exists()
