"""Point-cloud classification with farthest-point sampling, whose sizes are NumPy integers.

In eager PyTorch, such a size has crashed `torch.cuda.IntTensor` at random. Here sizes are read once, at
compile time, and "cuda" means the plan's device. The Python loop stays a loop in the plan.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import gradplan

BATCH, POINTS, SAMPLES = np.int32([16, 256, 32])


def take(cloud, index):
    return cloud.gather(1, index.long().unsqueeze(2).expand(-1, -1, 3))


def farthest_points(cloud, count):
    chosen = torch.cuda.IntTensor(BATCH, count).zero_()
    gap = torch.full((BATCH, POINTS), 1e10).cuda()
    for i in range(1, count):
        gap = torch.minimum(gap, (cloud - take(cloud, chosen[:, i - 1 : i])).pow(2).sum(2))
        chosen[:, i] = gap.argmax(1)
    torch.cuda.synchronize()
    return chosen


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.head = nn.Linear(32, 3)

    def forward(self, cloud, label):
        features = self.shared(take(cloud, farthest_points(cloud, SAMPLES)))
        return F.cross_entropy(self.head(features.max(1).values), label)


def batch():
    """A cloud's class is the axis along which it is stretched."""
    label = torch.randint(3, (BATCH,))
    return torch.randn(BATCH, POINTS, 3) * (1 + F.one_hot(label, 3)).unsqueeze(1), label


torch.manual_seed(0)
model = PointNet()
step = gradplan.compile(model, batch(), optimizer=torch.optim.Adam(model.parameters(), lr=3e-3))

for i in range(101):
    loss = step(*batch())
    if i % 20 == 0:
        print(f"step {i}: loss {loss:.4f}")
