"""Which experts a mixture picks, where, and when."""

from functools import lru_cache

import numpy as np
from matplotlib.figure import Figure

from calkit.report.canvas import (
    FAINT,
    Runs,
    colour,
    legend,
    literal,
    make_room,
    panels,
    runs_with,
    text_width,
    title,
)

_MIXTURE = "diagnostics that were made with a mixture's expert_names"


def _names(runs: Runs) -> list[str]:
    """The experts' names, with repeated ones numbered."""
    names = runs_with(runs, "experts", "names", needs=_MIXTURE)[0]
    return [
        f"{name} #{names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def plot_expert_selection(runs: Runs) -> Figure:
    """The share of nodes that have each expert as their first and as their second choice."""
    names = [literal(name) for name in _names(runs)]
    shares = 100 * np.mean(runs_with(runs, "experts", "selected", needs=f"{_MIXTURE} and details"), axis=0)
    figure, (axes,) = panels(1, (2.4, max(2.4, 0.2 * len(names))))
    for rank, share in enumerate(shares):
        shades = [colour(index) for index in range(len(names))]
        axes.barh(
            range(len(names)), share, left=shares[:rank].sum(0), color=shades, alpha=0.35 if rank else 1
        )
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("nodes, %")
    title(axes, "First choice, and second (pale)" if len(shares) > 1 else "Chosen expert")
    make_room(figure, left=max(text_width(names) - 0.5, 0))
    return figure


def plot_gate_weights(runs: Runs) -> Figure:
    """Each expert's mean gate weight over the epochs of the first run."""
    weights = runs_with(runs, "experts", "gate_weights", needs=f"{_MIXTURE} and history")[0]
    epochs = runs_with(runs, "experts", "epoch", needs=f"{_MIXTURE} and history")[0]
    figure, (axes,) = panels(1, (2.8, 2.4))
    lines = {
        name: axes.plot(epochs, weight, color=colour(index), marker="." if len(epochs) == 1 else "")[0]
        for index, (name, weight) in enumerate(zip(_names(runs), weights, strict=True))
    }
    axes.set(xlabel="epoch", ylabel="mean gate weight", ylim=(0, None))
    axes.locator_params(axis="x", nbins=5, integer=True)
    title(axes, "Gate weights over training")
    legend(figure, lines)
    return figure


def plot_expert_graph(runs: Runs) -> Figure:
    """The nodes of a small graph in the colour of their first expert, in the first run."""
    drawn = runs_with(runs, "experts", "graph", needs=f"{_MIXTURE}, details and a small graph")[0]
    expert, edges = np.array(drawn["expert"]), tuple(zip(*drawn["edges"], strict=True))
    position = _layout(len(expert), edges)
    figure, (axes,) = panels(1, (5.6, 3.8))
    segments = position[np.array(edges, dtype=int).reshape(-1, 2)]
    # One line with gaps is a far smaller drawing than a thousand segments.
    gaps = np.full((len(segments), 1, 2), np.nan)
    axes.plot(*np.concatenate([segments, gaps], axis=1).reshape(-1, 2).T, color=FAINT, linewidth=0.6)
    dots = {
        name: axes.plot(*position[expert == index].T, "o", markersize=4, color=colour(index))[0]
        for index, name in enumerate(_names(runs))
    }
    axes.set_axis_off()
    part = (
        ""
        if len(expert) == drawn["nodes"]
        else f": a neighbourhood of {len(expert)} of {drawn['nodes']:,} nodes"
    )
    title(axes, f"First choice of each node{part}")
    legend(figure, dots)
    return figure


@lru_cache(maxsize=16)
def _layout(nodes: int, edges: tuple[tuple[int, int], ...]) -> np.ndarray:
    import networkx

    graph = networkx.empty_graph(nodes)
    graph.add_edges_from(edges)
    return np.array(list(networkx.spring_layout(graph, seed=0).values()))
