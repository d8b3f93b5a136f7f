"""The ridge-penalised fit that vector and matrix scaling share."""

import numpy as np
from numpy.typing import NDArray

from calkit_plugins.scaling.temperature import Sample, softmax


def fit_affine(
    sample: Sample, penalty: NDArray, bias_penalty: float, usual_bias: NDArray
) -> tuple[NDArray, NDArray]:
    """The W and b of least NLL(z + W z + b) + sum(penalty * W^2) + bias_penalty * |b - usual_bias|^2.

    W has the shape of `penalty`: it is a matrix, or only a diagonal.
    """
    from scipy.optimize import minimize

    ridge = np.append(penalty, np.full(sample.classes, bias_penalty))
    curvature = sum(
        _against(doubt(z + usual_bias[:, None]) * weights, z * z, penalty.ndim)
        for z, weights in zip(sample.blocks, sample.weights, strict=True)
    )
    # In these units every parameter has about the same curvature, which saves most of the iterations.
    unit = 1 / np.sqrt(curvature / sample.rows + 2 * ridge + 1e-8)
    nll_of = _AffineNll(sample, usual_bias)

    def parameters(point: NDArray) -> tuple[NDArray, NDArray]:
        values = (unit * point).astype(np.float32)
        return values[: penalty.size].reshape(penalty.shape), values[penalty.size :] + usual_bias

    def objective(point: NDArray) -> tuple[float, NDArray]:
        (nll, gradient), values = nll_of(*parameters(point)), unit * point
        return nll + ridge @ values**2, unit * (gradient + 2 * ridge * values)

    limits = {"ftol": 1e-8, "gtol": 1e-4, "maxiter": 500}
    return parameters(minimize(objective, np.zeros(len(unit)), jac=True, method="L-BFGS-B", options=limits).x)


def doubt(block: NDArray) -> NDArray:
    """p (1 - p): how strongly a row's NLL bends with each of its logits."""
    probs = softmax(block)
    return probs * (1 - probs)


def _against(by_class: NDArray, inputs: NDArray, ndim: int) -> NDArray:
    """For each entry of W and then of b, the sum over rows of `by_class` times what the entry multiplies."""
    weight = by_class @ inputs.T if ndim == 2 else np.einsum("kr,kr->k", by_class, inputs)
    return np.concatenate([weight.ravel(), by_class.sum(1)], dtype=np.float64)


class _AffineNll:
    """The mean NLL of z + W z + b, and its gradient.

    A class that no row has would never be predicted again, so it keeps its starting share of each label.
    """

    def __init__(self, sample: Sample, start: NDArray) -> None:
        self.sample = sample
        self.absent = np.flatnonzero(np.bincount(np.concatenate(sample.labels), minlength=len(start)) == 0)
        self.shares = [softmax(z + start[:, None])[self.absent] for z in sample.blocks if len(self.absent)]

    def __call__(self, weight: NDArray, bias: NDArray) -> tuple[float, NDArray]:
        nll, gradient = 0.0, np.zeros(weight.size + bias.size)
        for index, (block, at_label, weights) in enumerate(
            zip(self.sample.blocks, self.sample.positions, self.sample.weights, strict=True)
        ):
            out = weight @ block + block if weight.ndim == 2 else (1 + weight[:, None]) * block
            out += bias[:, None]
            out -= out.max(0)
            true = out.take(at_label)
            if self.shares:
                true += (self.shares[index] * (out[self.absent] - true)).sum(0)
            total = np.exp(out, out=out).sum(0)
            nll += ((np.log(total) - true) * weights).sum(dtype=np.float64)
            out *= weights / total
            out.ravel()[at_label] -= weights * (1 - self.shares[index].sum(0)) if self.shares else weights
            if self.shares:
                out[self.absent] -= weights * self.shares[index]
            gradient += _against(out, block, weight.ndim)
        return nll / self.sample.rows, gradient / self.sample.rows
