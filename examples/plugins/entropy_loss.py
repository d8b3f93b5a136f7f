import torch

import calkit


class EntropyBonus(torch.nn.Module):
    """Cross-entropy, less `beta` times the entropy of the prediction."""

    def __init__(self, *, beta: calkit.NonNegative = 0.1):
        super().__init__()
        self.beta = beta

    def forward(self, logits, labels):
        log_probs = logits.log_softmax(1)
        entropy = -(log_probs.exp() * log_probs).sum(1).mean()
        return torch.nn.functional.nll_loss(log_probs, labels) - self.beta * entropy


@calkit.hookimpl
def calkit_losses():
    return {"entropy_bonus": EntropyBonus}
