from torch_geometric.nn import GraphSAGE

import calkit


class DeepSAGE(calkit.Classifier):
    """PyG's GraphSAGE, with three layers."""

    hidden: int = 32

    def build(self, graph, classes):
        return GraphSAGE(graph.num_features, self.hidden, num_layers=3, out_channels=classes, dropout=0.5)


@calkit.hookimpl
def calkit_classifiers():
    return {"deep_sage": DeepSAGE}
