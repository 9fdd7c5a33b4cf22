"""A GAN as such scripts are really written: globals, meters, lazy penalties and a progress bar in the step.

The one line for gradplan is `@gradplan.jit`. The samples are points on a ring. This needs `pip install tqdm`.
"""

import argparse
import copy
import math
import random
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import gradplan

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=1000)
parser.add_argument("--batch", type=int, default=64)
parser.add_argument("--r1-every", type=int, default=16)
parser.add_argument("--path-every", type=int, default=4)
args = parser.parse_args()


class AverageMeter:
    def __init__(self):
        self.sum, self.count = 0.0, 0

    def update(self, value, n=1):
        self.sum += value * n
        self.count += n

    def __str__(self):
        return f"{self.sum / self.count:.3f}"


def mlp(fan_in, fan_out):
    return nn.Sequential(
        nn.Linear(fan_in, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, fan_out)
    )


def cycle(loader):
    while True:
        yield from loader


def set_requires_grad(module, flag):
    for p in module.parameters():
        p.requires_grad = flag


random.seed(0)
torch.manual_seed(0)
angles = 2 * math.pi * torch.rand(4096)
ring = 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(4096, 2)
loader = cycle(DataLoader(ring, args.batch, shuffle=True, drop_last=True))

G, D = mlp(8, 2), mlp(2, 1)
G_ema = copy.deepcopy(G).eval()
opt_g, opt_d = (torch.optim.Adam(each.parameters(), 2e-3, betas=(0.0, 0.99)) for each in (G, D))
meters = defaultdict(AverageMeter)
mean_path_length = 0
fixed_z = torch.randn(512, 8)
pbar = tqdm(range(args.iterations + 1))


@gradplan.jit
def train_step(i, real):
    global mean_path_length
    for group in opt_g.param_groups + opt_d.param_groups:
        group["lr"] = 2e-3 * min(1, 2 - 2 * i / (args.iterations + 1))

    set_requires_grad(G, False)
    set_requires_grad(D, True)
    blur = random.uniform(0, 0.1)
    real_pred = D(real + blur * torch.randn_like(real))
    fake_pred = D(G(torch.randn(args.batch, 8)))
    d_loss = F.softplus(-real_pred).mean() + F.softplus(fake_pred).mean()
    D.zero_grad()
    d_loss.backward()
    opt_d.step()
    meters["d"].update(d_loss.item(), len(real))

    if i % args.r1_every == 0:
        real.requires_grad = True
        (grad,) = torch.autograd.grad(D(real).sum(), real, create_graph=True)
        r1 = grad.pow(2).sum(1).mean()
        D.zero_grad()
        (0.05 * args.r1_every * r1).backward()
        opt_d.step()
        meters["r1"].update(r1.item())

    set_requires_grad(G, True)
    set_requires_grad(D, False)
    g_loss = F.softplus(-D(G(torch.randn(args.batch, 8)))).mean()
    G.zero_grad()
    g_loss.backward()
    opt_g.step()
    meters["g"].update(g_loss.item(), len(real))

    if i % args.path_every == 0:
        z = torch.randn(args.batch // 2, 8, requires_grad=True)
        fake = G(z)
        (grad,) = torch.autograd.grad((fake * torch.randn_like(fake)).sum(), z, create_graph=True)
        lengths = grad.norm(dim=1)
        mean_path_length += 0.05 * (lengths.mean().item() - mean_path_length)
        G.zero_grad()
        (0.002 * args.path_every * (lengths - mean_path_length).pow(2).mean()).backward()
        opt_g.step()

    for slow, fast in zip(G_ema.parameters(), G.parameters(), strict=True):
        slow.data.mul_(0.95).add_(fast.data, alpha=0.05)

    if math.isnan(d_loss.item()):
        raise SystemExit(f"diverged at iteration {i}")
    pbar.set_postfix(meters, refresh=False, path=mean_path_length)


for i in pbar:
    train_step(i, next(loader))
    if i % 250 == 0:
        with torch.no_grad():
            pbar.write(
                f"step {i}: distance from the ring {(G_ema(fixed_z).norm(dim=1) - 2).abs().mean():.3f}"
            )
        meters.clear()

print(gradplan.explain(train_step))
