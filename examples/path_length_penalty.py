"""A small StyleGAN2 with fresh noise, and the path-length penalty on every eighth step.

The penalty differentiates a gradient, which torch.compile refuses, and which has ended long eager runs with
a double free. In a plan, every buffer's life is fixed before the first step.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

import gradplan

BATCH, LATENT, WIDTH, SIDE = 8, 16, 8, 8
PENALTY_INTERVAL = 8


class StyledConv(nn.Module):
    """Each sample has a kernel of its own, and so a group of its own."""

    def __init__(self):
        super().__init__()
        self.style = nn.Linear(LATENT, WIDTH)
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, 3, 3))
        self.noise_gain = nn.Parameter(torch.zeros(1))

    def forward(self, x, w):
        batch, _, height, width = x.shape
        kernels = self.weight * (1 + self.style(w)).view(batch, 1, WIDTH, 1, 1)
        kernels = kernels * torch.rsqrt(kernels.pow(2).sum([2, 3, 4], keepdim=True) + 1e-8)
        x = F.conv2d(x.reshape(1, -1, height, width), kernels.flatten(0, 1), padding=1, groups=batch)
        noise = x.new(batch, 1, height, width).normal_()
        return F.leaky_relu(x.view(batch, WIDTH, height, width) + self.noise_gain * noise, 0.2)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.mapping = nn.Sequential(nn.Linear(LATENT, LATENT), nn.LeakyReLU(0.2))
        self.constant = nn.Parameter(torch.randn(1, WIDTH, SIDE // 2, SIDE // 2))
        self.coarse, self.fine = StyledConv(), StyledConv()
        self.to_image = nn.Conv2d(WIDTH, 1, 1)
        self.register_buffer("mean_length", torch.zeros(()))

    def forward(self):
        w = self.mapping(Variable(torch.randn(BATCH, LATENT)).cuda())
        x = self.coarse(self.constant.repeat(BATCH, 1, 1, 1), w)
        x = self.fine(F.interpolate(x, scale_factor=2, mode="bilinear"), w)
        return self.to_image(x), w


def path_length_penalty(image, w):
    probe = torch.randn_like(image) / math.sqrt(SIDE * SIDE)
    (slopes,) = torch.autograd.grad((image * probe).sum(), w, create_graph=True)
    lengths = slopes.pow(2).sum(1).sqrt()
    g.mean_length.lerp_(lengths.detach().mean(), 0.1)
    return (lengths - g.mean_length).pow(2).mean()


def train_d(real):
    with torch.no_grad():
        fake, _ = g()
    loss = F.softplus(d(fake)).mean() + F.softplus(-d(real)).mean()
    d_optimizer.zero_grad()
    loss.backward()
    d_optimizer.step()
    return loss


def train_g(regularize):
    fake, w = g()
    loss = F.softplus(-d(fake)).mean()
    if regularize:
        loss = loss + 2 * PENALTY_INTERVAL * path_length_penalty(fake, w)
    g_optimizer.zero_grad()
    loss.backward(inputs=list(g.parameters()))
    g_optimizer.step()
    return fake.detach()


def real_images():
    """Ramps from left to right."""
    return torch.linspace(-1, 1, SIDE).expand(BATCH, 1, SIDE, SIDE) * (1 + torch.randn(BATCH, 1, 1, 1) / 10)


torch.manual_seed(0)
g = Generator()
d = nn.Sequential(nn.Flatten(), nn.Linear(SIDE * SIDE, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
g_optimizer = torch.optim.Adam(g.parameters(), lr=2e-3, betas=(0.0, 0.99))
d_optimizer = torch.optim.Adam(d.parameters(), lr=2e-3, betas=(0.0, 0.99))

modules = {"g": g, "d": d}
d_step = gradplan.compile_function(train_d, [real_images()], modules=modules, optimizers=d_optimizer)
g_step = gradplan.compile_function(train_g, [False], modules=modules, optimizers=g_optimizer)

for i in range(1001):
    real = real_images()
    d_step(real)
    fake = g_step(i % PENALTY_INTERVAL == 0)  # True and False each get a plan
    if i % 200 == 0:
        gap = (fake.mean(0) - real.mean(0)).pow(2).mean()
        print(f"step {i}: gap to the real images {gap:.4f}, path length {g.mean_length:.3f}")
