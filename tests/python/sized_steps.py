"""Steps whose sizes change from call to call. Each gives a module, its loss, and a way to draw a batch."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = {}


def case(make):
    STEPS[make.__name__] = make
    return make


def mlp(*widths):
    layers = [x for a, b in itertools.pairwise(widths) for x in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


@case
def batch_statistics(size):
    net = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))

    def loss(x, labels):
        logits = net(x)
        return F.cross_entropy(logits, labels) + 0.1 * logits.var(0).mean() + logits.std() / len(x), logits

    return net, loss, lambda: (torch.randn(n := size(), 5), torch.randint(3, (n,)))


@case
def language_model(size):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(20, 8), nn.Parameter(torch.randn(64, 8))
            self.norm, self.qkv, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 20)

        def forward(self, ids):
            batch, length = ids.shape
            x = self.tokens(ids) + self.places[:length]
            q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return self.head(x + mixed.transpose(1, 2).reshape(batch, length, 8))

    net = Net()

    def loss(ids):
        logits = net(ids[:, :-1])
        return F.cross_entropy(logits.reshape(-1, 20), ids[:, 1:].reshape(-1), ignore_index=0), logits[:, -1]

    return net, loss, lambda: (torch.randint(20, (3, size())),)


@case
def two_lengths(size):
    net = nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True)

    def loss(source, target):
        later = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        out = net(source, target, tgt_mask=later, tgt_is_causal=True)
        return (out * target).mean(), out.flatten(0, 1)

    return net, loss, lambda: (torch.randn(2, size(), 8), torch.randn(2, size(), 8))


@case
def batch_and_length(size):
    net = mlp(4, 8, 4)

    def loss(x):
        flat = net(x.flatten(0, 1))
        scores = (flat.view_as(x) @ x.transpose(1, 2) / math.sqrt(x.shape[1])).softmax(-1)
        return flat.square().mean() + scores[:, 0].max(1).values.sum() / x.shape[0], scores

    return net, loss, lambda: (torch.randn(size(), size(), 4),)


@case
def audio(size):
    net = nn.Sequential(
        nn.Conv1d(2, 4, 5, stride=3, padding=2),
        nn.GroupNorm(2, 4),
        nn.GELU(),
        nn.MaxPool1d(2),
        nn.Conv1d(4, 4, 3, padding=1),
        nn.ConvTranspose1d(4, 2, 4, stride=2),
    )

    def loss(x):
        out = net(x)
        return out.abs().mean() + out.amax(2).mean(), out

    return net, loss, lambda: (torch.randn(2, 2, 40 + 7 * size()),)


@case
def images(size):
    net = nn.ModuleList(
        [
            nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()),
            nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(4, 4, 3, padding=1), nn.Upsample(scale_factor=2)),
            nn.Conv2d(8, 3, 1),
        ]
    )

    def loss(x, labels):
        skip = net[0](x)
        logits = net[2](torch.cat([skip, net[1](skip)], 1))
        return F.cross_entropy(logits, labels), F.adaptive_avg_pool2d(logits, 1)

    def draw():
        shape = (2 * size(), 2 * size())
        return torch.randn(2, 2, *shape), torch.randint(3, (2, *shape))

    return net, loss, draw


@case
def graph(size):
    net = mlp(8, 8, 4)

    def loss(x, edges):
        loops = torch.arange(len(x)).expand(2, -1)
        source, target = torch.cat([edges, loops], 1)
        messages = net(torch.cat([x[source], x[target]], 1))
        degrees = x.new_zeros(len(x)).index_add_(0, target, x.new_ones(len(target)))
        out = torch.zeros_like(x).index_add(0, target, messages) / degrees[:, None]
        return F.mse_loss(out, x), out

    return net, loss, lambda: (torch.randn(n := size(), 4), torch.randint(n, (2, 3 * size())))


@case
def recurrent(size):
    net = nn.LSTM(3, 4, bidirectional=True)

    def loss(x):
        out, (last, _) = net(x)
        return out.mean() + last.square().sum(), out

    return net, loss, lambda: (torch.randn(size(), 2, 3),)


@case
def gradient_penalty(size):
    net = mlp(3, 8, 1)

    def loss(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(x).logsumexp(0).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean() + checkpoint(net, x, use_reentrant=False).mean(), slope

    return net, loss, lambda: (torch.randn(size(), 3),)


@case
def ranking(size):
    net = mlp(3, 8, 1)

    def loss(x):
        scores = net(x)[:, 0]
        ordered = scores.sort(descending=True).values
        best = scores.topk(2).values.sum() + scores[scores.argmin()] + scores.flip(0)[0]
        return ordered.cumsum(0).mean() + best + scores.roll(1).diff().abs().mean(), ordered

    return net, loss, lambda: (torch.randn(size(), 3),)


@case
def masked_points(size):
    net = mlp(3, 8, 1)

    def loss(points):
        inside = points[..., 0] > 0
        density = points.new_zeros(points.shape[:-1])
        density[inside] = net(points[inside])[:, 0]
        return density.square().mean() + points.masked_select(inside[..., None]).mean(), density

    return net, loss, lambda: (torch.randn(8, 16, 3) + size() / 60 - 0.3,)


@case
def lengths_from_data(size):
    net = mlp(3, 8, 1)

    def loss(x, ids, count):
        kinds, places = ids.unique(return_inverse=True)
        pooled = x.new_zeros(len(kinds), 3).index_add(0, places, x)
        return net(pooled).mean() + net(x[:count]).square().mean(), kinds

    return net, loss, lambda: (torch.randn(40, 3), torch.randint(size() + 4, (40,)), torch.tensor(size()))


@case
def python_data(size):
    net = nn.Embedding(10, 4)

    def loss(tokens):
        out = net(torch.tensor(tokens))
        value = out.square().sum() / len(tokens)
        assert value.item() == value.item() > 0
        return value, out

    return net, loss, lambda: (torch.randint(10, (size(),)).tolist(),)
