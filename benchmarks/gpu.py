"""On a GPU: the GETS epoch beside plain PyG, and the kernels beside torch's CSR product.

`python -m benchmarks.gpu` runs just these, and then measures a whole fit.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import calkit
from benchmarks.calibrators import gets_epoch
from benchmarks.harness import Case, Contest, now
from benchmarks.inputs import job, preset_for
from benchmarks.plain.libraries import CsrProduct, PyG, torch_csr
from calkit import ops

GRAPHS = ("generated-arxiv", "generated-reddit")


def propagation(name: str, width: int) -> Contest:
    matrix = job(name).graph.to("cuda").normalized
    x, theirs = torch.randn(matrix.shape[1], width, device="cuda"), torch_csr(matrix)
    return Contest(lambda: matrix @ x, {"torch CSR": lambda: theirs @ x})


def aggregation(name: str, count: int = 7, k: int = 2, width: int = 64) -> Contest:
    """At the calibration nodes, with the gradients of the hidden states and the weights."""
    data = job(name).to("cuda")
    matrix, classes = data.graph.normalized.select(data.split.calibration), data.logits.shape[1]
    shapes = (matrix.shape[1], count * width), (count, width, classes), (count, classes)
    hidden, weight, bias = (torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes)
    gates, experts = torch.rand(matrix.shape[0], count, device="cuda").topk(k)
    pair = torch_csr(matrix), torch_csr(matrix.T)

    def with_gradients(out: Tensor) -> list[Tensor]:
        return [out, *torch.autograd.grad(out, (hidden, weight, bias), out)]

    def composed() -> list[Tensor]:
        sums = CsrProduct.apply(*pair, hidden).view(-1, count, width)
        shares = gates.new_zeros(len(gates), count).scatter_(1, experts, gates)
        return with_gradients((shares[:, :, None] * sums).flatten(1) @ weight.flatten(0, 1) + shares @ bias)

    def fused() -> list[Tensor]:
        return with_gradients(ops.gated_aggregate(matrix, hidden, weight, bias, experts, gates))

    return Contest(fused, {"torch CSR": composed})


def cases() -> Iterator[Case]:
    case = partial(Case, size="huge", device="cuda")
    for name in GRAPHS if torch.cuda.is_available() else ():
        target = 15 if name == "generated-reddit" else None
        yield case("GPU: GETS epoch", name, partial(gets_epoch, name, {"PyG": PyG}, "cuda"), target)
        yield case("GPU: gated aggregation, forward and backward", name, partial(aggregation, name))
        for width in (1, 16, 41, 64, 256):
            yield case("GPU: propagation", f"{name}, width {width}", partial(propagation, name, width))


def whole_fit(name: str, epochs: int = 100) -> str:
    """From a graph on the host with nothing cached. The memory is all that torch holds on the GPU."""
    data, model = (
        job(name),
        calkit.calibrator("gets", preset=preset_for(name), max_epochs=epochs, patience=None),
    )
    nodes = {"calibration": data.split.calibration, "train": data.split.train}
    torch.cuda.reset_peak_memory_stats()
    started = now()
    model.fit(data.fresh_graph(), data.logits.cuda(), data.labels, **nodes)
    seconds, peak = now() - started, torch.cuda.max_memory_allocated()
    return f"GETS on {name}, {epochs} epochs, upload and set-up: {seconds:.1f} s, peak {peak / 1e9:.2f} GB"


if __name__ == "__main__":
    import gc

    from benchmarks.__main__ import main

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with calkit.use_backend("native"):
        main(only="^GPU", size=["huge"], budget=0.5)
        job.cache_clear()
        gc.collect()
        print(f"\n{whole_fit('generated-reddit')}")
