"""Small graphs with a known truth, for tests of what a calibrator should find."""

from types import SimpleNamespace

import torch

import calkit


def communities(seed, n=3000, shares=(0.4, 0.3, 0.2, 0.1), signal=1.2, known=0.3):
    """Like links to like, and the logits are calibrated for `shares`, but see only half the features."""
    generator, shares = torch.Generator().manual_seed(seed), torch.tensor(shares)
    labels = shares.multinomial(n, replacement=True, generator=generator)
    pairs = torch.randint(n, (2, 6 * n), generator=generator)
    kept = (labels[pairs[0]] == labels[pairs[1]]) | (torch.rand(6 * n, generator=generator) < 0.2)
    means = signal * torch.eye(len(shares))[labels]
    seen, other = (means + torch.randn(means.shape, generator=generator) for _ in range(2))
    features = torch.cat([seen, other], dim=1)
    train, calibration, test = torch.arange(n).tensor_split([int(known * n * 2 / 3), int(known * n)])
    return SimpleNamespace(
        graph=calkit.Graph(pairs[:, kept], n, features, undirected=True),
        edge_index=pairs[:, kept],
        features=features,
        logits=signal * seen + shares.log(),
        labels=labels,
        known=labels.index_fill(0, test, -1),
        nodes={"calibration": calibration, "train": train},
        test=test,
    )


def fit(spec, data, **changes):
    arguments = {"graph": data.graph, "logits": data.logits, "labels": data.labels, **data.nodes}
    return calkit.calibrator(spec).fit(**arguments | changes)


def nll(data, probs):
    return calkit.evaluate(data.labels, probs=probs, nodes=data.test, metrics="nll")["nll"]
