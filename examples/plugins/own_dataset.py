from torch_geometric.datasets import KarateClub

import calkit


def karate():
    """Zachary's karate club."""
    return KarateClub()


@calkit.hookimpl
def calkit_datasets():
    return {"karate": karate}
