from torch_geometric.nn import GraphSAGE

import calkit


def sage(shapes, *, hidden: calkit.Count = 16, layers: calkit.Count = 2):
    """GraphSAGE on the logits."""
    return calkit.nn.PyGExpert(GraphSAGE(shapes.classes, hidden, layers, shapes.outputs))


@calkit.hookimpl
def calkit_experts():
    return {"sage": sage}
