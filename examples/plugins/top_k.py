import math

import torch

import calkit
from calkit.rules import Certificate, Share


class TopK(calkit.Rule):
    """Every node's k likeliest classes, with k as small as the coverage allows."""

    coverage: Share = 0.9

    @property
    def promise(self):
        return {"coverage": self.coverage}

    def certify(self, candidates, sample):
        ranks = ranks_of(candidates)[sample.rows, sample.labels].sort().values
        place = math.ceil((len(sample) + 1) * self.coverage) - 1
        if place >= len(sample):
            everything = {"rank": torch.tensor(candidates.probs.shape[1])}
            return Certificate(everything, "There are too few labels.", certified=False)
        return Certificate({"rank": ranks[place]}, f"The first {ranks[place] + 1} classes are enough.")

    def choose(self, candidates, thresholds):
        return ranks_of(candidates) <= thresholds["rank"]


def ranks_of(candidates):
    return candidates.probs.argsort(1, descending=True).argsort(1)


@calkit.hookimpl
def calkit_rules():
    return {"top_k": TopK}
