"""The examples as PyTorch modules. Their state has the names that the descriptions give it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Classifier(nn.Module):
    """examples/fashion_mnist.json"""

    def __init__(self, side: int = 28, width: int = 32, hidden: int = 128) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, width, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, 2 * width, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(2 * width)
        self.dense = nn.Linear(2 * width * (side // 4) ** 2, hidden)
        self.logits = nn.Linear(hidden, 10)

    def predict(self, pixels: Tensor) -> Tensor:
        h = F.max_pool2d(F.relu(self.norm1(self.conv1(pixels))), 2)
        h = F.max_pool2d(F.relu(self.norm2(self.conv2(h))), 2)
        logits: Tensor = self.logits(F.dropout(F.relu(self.dense(h.flatten(1))), 0.25, self.training))
        return logits

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.predict(pixels), labels)


class PenalizedClassifier(nn.Module):
    """examples/gradient_penalty.json"""

    def __init__(self, side: int = 28, width: int = 16, hidden: int = 64) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, width, 3, stride=2, padding=1)
        self.conv2 = nn.Conv2d(width, 2 * width, 3, stride=2, padding=1)
        self.dense = nn.Linear(2 * width * ((side + 3) // 4) ** 2, hidden)
        self.logits = nn.Linear(hidden, 10)

    def predict(self, pixels: Tensor) -> Tensor:
        h = F.silu(self.conv2(F.silu(self.conv1(pixels))))
        logits: Tensor = self.logits(F.silu(self.dense(h.flatten(1))))
        return logits

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        pixels = pixels.detach().requires_grad_()
        errors = F.cross_entropy(self.predict(pixels), labels, reduction="none")
        (slope,) = torch.autograd.grad(errors.sum(), pixels, create_graph=True)
        penalty: Tensor = torch.linalg.vector_norm(slope, dim=(1, 2, 3)).mean()
        return errors.mean() + 0.1 * penalty
