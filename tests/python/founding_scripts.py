"""The habits of the four programs whose crashes gradplan answers, with each loop's whole body as the step.

Each takes what wraps its step, and returns all that it has computed and logged.
"""

import copy
import io
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

# StyleGAN2

STYLE, WIDTH, SIDE = 4, 4, 8


def normal(*shape):
    """From NumPy, since a call in eager draws other numbers from PyTorch than a plan does."""
    return torch.from_numpy(np.random.standard_normal(shape))


def blur(images):
    taps = torch.tensor([1.0, 2.0, 1.0])
    kernel = torch.outer(taps, taps).flip(0, 1) / 16
    return F.conv2d(F.pad(images.flatten(0, 1)[:, None], [1] * 4), kernel[None, None]).view_as(images)


class Modulated(nn.Module):
    """Each sample has weights of its own, as a group of one convolution."""

    def __init__(self, channels):
        super().__init__()
        self.affine, self.weight = nn.Linear(STYLE, WIDTH), nn.Parameter(torch.randn(channels, WIDTH, 3, 3))
        self.loudness = nn.Parameter(torch.zeros(1))

    def forward(self, x, style):
        weight = self.weight * (1 + self.affine(style))[:, None, :, None, None]
        weight = weight * (weight.square().sum([2, 3, 4], keepdim=True) + 1e-8).rsqrt()
        y = F.conv2d(x.reshape(1, -1, *x.shape[2:]), weight.flatten(0, 1), padding=1, groups=len(x))
        return y.view(len(x), -1, *x.shape[2:]) + self.loudness * normal(len(x), 1, *x.shape[2:])


class Painter(nn.Module):
    def __init__(self):
        super().__init__()
        self.mapping, self.start = nn.Linear(STYLE, STYLE), nn.Parameter(torch.randn(1, WIDTH, SIDE, SIDE))
        self.hidden, self.colour, self.gain = Modulated(WIDTH), Modulated(3), nn.Linear(STYLE, 1)

    def forward(self, codes):
        first, last = (self.mapping(each)[:, None] for each in (codes[0], codes[-1]))
        crossover = random.randint(1, 2) if len(codes) > 1 else 3
        styles = torch.cat([first.repeat(1, crossover, 1), last.repeat(1, 3 - crossover, 1)], 1)
        x = F.leaky_relu(self.hidden(self.start.repeat(len(styles), 1, 1, 1), styles[:, 0]), 0.2)
        return self.colour(blur(x), styles[:, 1]) * self.gain(styles[:, 2])[..., None, None], styles


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.score = nn.Conv2d(3, WIDTH, 3, 2, 1), nn.Linear((WIDTH + 1) * 16, 1)

    def forward(self, images):
        x = F.leaky_relu(self.convolution(images), 0.2)
        spread = (x.var(0, unbiased=False) + 1e-8).sqrt().mean()
        return self.score(torch.cat([x, spread.expand(len(x), 1, 4, 4)], 1).flatten(1))


class Sampled(torch.autograd.Function):
    """grid_sample with a second derivative, which PyTorch's own lacks."""

    @staticmethod
    def forward(ctx, images, grid):
        ctx.save_for_backward(images, grid)
        return F.grid_sample(images, grid, align_corners=False)

    @staticmethod
    def backward(ctx, gradient):
        return Scattered.apply(gradient, *ctx.saved_tensors), None


class Scattered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gradient, images, grid):
        ctx.save_for_backward(grid)
        return torch.ops.aten.grid_sampler_2d_backward(gradient, images, grid, 0, 0, False, (True, False))[0]

    @staticmethod
    def backward(ctx, gradient):
        return Sampled.apply(gradient, *ctx.saved_tensors), None, None


class Augmenter:
    """It turns more images as the critic grows surer, and pads by as much as the turns need."""

    def __init__(self):
        self.chance, self.updates, self.tally = 0.5, 0, torch.zeros(2)

    def __call__(self, images):
        angles = normal(len(images)) * (normal(len(images)).sigmoid() < self.chance)
        turns = torch.eye(3).repeat(len(images), 1, 1)
        turns[:, :2, :2] = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(
            -1, 2, 2
        )
        back = torch.inverse(turns)[:, :2]
        margin = ((back.abs().sum(2).max() - 1) * SIDE / 2).clamp(1.5, 3).ceil().to(torch.int32)
        padded = F.pad(images, (margin, margin, margin, margin), mode="reflect")
        grid = F.affine_grid(back * SIDE / padded.shape[-1], images.shape, align_corners=False)
        return Sampled.apply(padded, grid)

    @torch.no_grad()
    def adapt(self, scores):
        self.tally += torch.tensor((scores.sign().sum().item(), len(scores)))
        self.updates += 1
        if self.updates % 2 == 0:
            signs, count = self.tally.tolist()
            self.chance = min(1, max(0, self.chance + math.copysign(0.05, signs / count - 0.6)))
            self.tally.mul_(0)


def for_ever(loader):
    while True:
        yield from loader


def style_gan(wrap, augmenter=None):
    painter, critic = Painter(), Critic()
    average = copy.deepcopy(painter).eval()
    optimizers = {each: torch.optim.Adam(each.parameters(), 2e-3, (0.0, 0.99)) for each in (painter, critic)}
    batches = for_ever(DataLoader(torch.randn(8, 3, SIDE, SIDE), batch_size=4))
    augment = augmenter or (lambda images: images)
    bar, losses, log, usual_length = tqdm(range(12), file=io.StringIO()), {}, [], 0

    def codes(count):
        return normal(2, count, STYLE).unbind(0) if random.random() < 0.9 else [normal(count, STYLE)]

    def only(learner):
        for module in painter, critic:
            for parameter in module.parameters():
                parameter.requires_grad = module is learner

    def descend(module, loss):
        module.zero_grad()
        loss.backward()
        optimizers[module].step()

    @wrap
    def step(i):
        nonlocal usual_length
        real = next(batches).to("cpu")
        only(critic)
        real_scores, fake_scores = critic(augment(real)), critic(augment(painter(codes(4))[0]))
        losses["critic"] = F.softplus(-real_scores).mean() + F.softplus(fake_scores).mean()
        losses["real"] = real_scores.mean()
        descend(critic, losses["critic"])
        if augmenter:
            augmenter.adapt(real_scores)
        if i % 4 == 0:
            real.requires_grad = True
            scores = critic(augment(real))
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            losses["r1"] = slope.pow(2).flatten(1).sum(1).mean()
            descend(critic, 20 * losses["r1"] + 0 * scores[0])
        only(painter)
        losses["painter"] = F.softplus(-critic(augment(painter(codes(4))[0]))).mean()
        descend(painter, losses["painter"])
        if i % 4 == 0:
            fake, styles = painter(codes(2))
            (slope,) = torch.autograd.grad((fake * normal(*fake.shape)).sum(), styles, create_graph=True)
            lengths = slope.pow(2).sum(2).mean(1).sqrt()
            target = usual_length + 0.01 * (lengths.mean() - usual_length)
            losses["path"], usual_length = (lengths - target).pow(2).mean(), target.detach()
            descend(painter, 8 * losses["path"] + 0 * fake[0, 0, 0, 0])
        latest = dict(painter.named_parameters())
        for name, parameter in average.named_parameters():
            parameter.data.mul_(0.9).add_(latest[name].data, alpha=0.1)
        log.append({name: each.mean().item() for name, each in losses.items()})
        bar.set_description("; ".join(f"{name}: {value:.4f}" for name, value in log[-1].items()))

    for i in bar:
        step(i)
    states = [each.state_dict() for each in (painter, critic, average)]
    return states, log, usual_length, list(bar.desc.encode()), augmenter and vars(augmenter)


def style_gan_with_ada(wrap):
    return style_gan(wrap, Augmenter())


# Unconstrained monotonic neural networks


def quadrature(count):
    """Worked out in NumPy at each use."""
    points, weights = np.polynomial.legendre.leggauss(count)
    return torch.tensor(points / 2 + 0.5), torch.tensor(weights / 2)


class Integrand(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1), nn.ELU())

    def forward(self, t, context):
        return super().forward(torch.cat([t, context], 1)) + 1


class Integral(torch.autograd.Function):
    @staticmethod
    def forward(ctx, end, integrand, flat_parameters, context, count):
        ctx.integrand, ctx.count = integrand, count
        ctx.save_for_backward(end.clone(), context)
        return end * sum(w * integrand(t * end, context) for t, w in zip(*quadrature(count), strict=True))

    @staticmethod
    def backward(ctx, gradient):
        end, context = ctx.saved_tensors
        points, weights = quadrature(ctx.count)
        contexts = context.repeat_interleave(ctx.count, 0)
        contexts.requires_grad_(True)
        with torch.enable_grad():
            heights = ctx.integrand.forward((end * points).view(-1, 1), contexts)
            upstream = (gradient * end * weights).view(-1, 1)
            parts = torch.autograd.grad(heights, ctx.integrand.parameters(), upstream, create_graph=True)
            (by_context,) = torch.autograd.grad(heights, contexts, upstream)
        by_parameter = torch.cat([each.contiguous().view(-1) for each in parts])
        by_context = by_context.view(len(end), ctx.count, -1).sum(1)
        return gradient * ctx.integrand(end, context), None, by_parameter, by_context, None


class Monotonic(nn.Module):
    def __init__(self):
        super().__init__()
        self.integrand, self.conditioner, self.count = Integrand(), nn.Linear(2, 4), 4

    def forward(self, x, others):
        h = self.conditioner(others)
        flat = torch.cat([each.contiguous().view(-1) for each in self.integrand.parameters()])
        area = Integral.apply(x, self.integrand, flat, h[:, 2:], self.count)
        return h[:, [0]].exp() * area + h[:, [1]], h[:, [0]] + self.integrand(x, h[:, 2:]).log()


def monotonic_regression(wrap):
    model, data = Monotonic(), torch.randn(40, 3)
    optimizer, total = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=1e-5), 0.0

    @wrap
    def step(start):
        nonlocal total
        x = data[start : start + 5].requires_grad_()
        loss = ((model(x[:, [0]], x[:, 1:])[0][:, 0] - x[:, 0] ** 3 - x[:, 1].sin()) ** 2).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()

    for start in range(0, 40, 5):
        step(start)
    return model.state_dict(), total


def monotonic_flow(wrap):
    model, lines, i, total = Monotonic(), [], 0, 0
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=1e-2)

    @wrap
    def step(batch):
        nonlocal i, total
        model.count = np.random.randint(2, 4) * 2
        optimizer.zero_grad()
        for part in batch.split(4):
            z, log_slope = model(part[:, :1], part[:, 1:])
            loss = (z.square() / 2 - log_slope).mean() / 2
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        for layer in model.integrand[0], model.integrand[2]:
            layer.weight.data /= max(layer.weight.norm().item(), 1.0)
        i += 1
        if i % 4 == 0:
            lines.append(f"{total / i:4f}")

    for batch in torch.randn(16, 8, 3):
        step(batch)
    return model.state_dict(), total, list(map(float, lines))


# U-Net


def twice(fan_in, fan_out):
    layers = nn.Conv2d(fan_in, fan_out, 3, padding=1, bias=False), nn.BatchNorm2d(fan_out)
    return nn.Sequential(*layers, nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.merge = twice(3, 4), twice(4, 8), twice(8, 4)
        self.up, self.head = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(4, 3, 1)

    def forward(self, images):
        skip = self.top(images)
        x = self.up(self.bottom(F.max_pool2d(skip, 2)))
        rows, columns = (torch.tensor([skip.size(axis) - x.size(axis)]) for axis in (2, 3))
        x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        return self.head(self.merge(torch.cat([skip, x], 1)))


def dice(shares, masks):
    truth = F.one_hot(masks, 3).permute(0, 3, 1, 2).to(shares)
    overlap, sizes = 2 * (shares * truth).sum((2, 3)), (shares + truth).sum((2, 3))
    return ((overlap + 1e-6) / (torch.where(sizes == 0, overlap, sizes) + 1e-6)).mean()


def segmentation(wrap):
    model = UNet().to(memory_format=torch.channels_last)
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3, weight_decay=1e-8, momentum=0.9, foreach=True)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=0.5)
    scaler, criterion = torch.amp.GradScaler("cpu", enabled=False), nn.CrossEntropyLoss()
    samples = [{"image": torch.randn(3, 9, 7), "mask": torch.randint(3, (9, 7))} for _ in range(24)]
    validation, bar = DataLoader(samples[:4], batch_size=2), tqdm(total=24, file=io.StringIO())
    log, global_step, epoch_loss = [], 0, 0

    @torch.inference_mode()
    def evaluate():
        model.eval()
        score = sum(dice(model(each["image"]).softmax(1), each["mask"]) for each in validation)
        model.train()
        return score / len(validation)

    @wrap
    def step(batch):
        nonlocal global_step, epoch_loss
        assert batch["image"].shape[1] == 3
        images = batch["image"].to(device="cpu", memory_format=torch.channels_last)
        masks = batch["mask"].to(device="cpu", dtype=torch.long)
        with torch.autocast("cpu", enabled=False):
            logits = model(images)
            loss = criterion(logits, masks)
            loss += 1 - dice(logits.softmax(1), masks)
        optimizer.zero_grad(set_to_none=True)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        bar.update(len(images))
        global_step += 1
        epoch_loss += loss.item()
        log.append({"loss": loss.item(), "step": global_step})
        bar.set_postfix(loss=loss.item())
        if global_step % 4 == 0:
            for parameter in model.head.parameters():
                if not (parameter.grad.isinf() | parameter.grad.isnan()).any():
                    log.append(np.histogram(parameter.grad.data.cpu().numpy(), 3))
            scheduler.step(score := evaluate())
            log.append([optimizer.param_groups[0]["lr"], score, logits.argmax(1)[0].float().cpu()])

    for batch in DataLoader(samples, batch_size=2):
        step(batch)
    return model.state_dict(), log, epoch_loss, bar.n, float(bar.postfix.removeprefix("loss="))


# PointNet++


def pick(points, indices):
    clouds = torch.arange(len(points), dtype=torch.long).view(-1, *[1] * (indices.dim() - 1))
    return points[clouds.repeat(1, *indices.shape[1:]), indices, :]


def spread_out(points, count):
    chosen, nearest = torch.zeros(len(points), count, dtype=torch.long), torch.ones(points.shape[:2]) * 1e10
    latest = torch.randint(0, points.shape[1], (len(points),))
    for i in range(count):
        chosen[:, i] = latest
        distance = ((points - pick(points, latest)[:, None]) ** 2).sum(-1)
        is_nearer = distance < nearest
        nearest[is_nearer] = distance[is_nearer]
        latest = nearest.max(-1)[1]
    return chosen


def neighbours(points, centres, radius, count):
    none = points.shape[1]
    indices = torch.arange(none).repeat(*centres.shape[:2], 1)
    indices[((centres[:, :, None] - points[:, None]) ** 2).sum(-1) > radius**2] = none
    indices = indices.sort(-1)[0][..., :count]
    is_missing = indices == none
    indices[is_missing] = indices[..., :1].repeat(1, 1, count)[is_missing]
    return indices


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.local = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.head = nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.4), nn.Linear(8, 4)
        )

    def forward(self, points):
        points = points.permute(0, 2, 1)
        centres = pick(points, spread_out(points, np.int64(4)))
        offsets = pick(points, neighbours(points, centres, 1.2, 5))
        offsets -= centres[:, :, None]
        features = torch.max(self.local(offsets.permute(0, 3, 2, 1)), 2)[0]
        return F.log_softmax(self.head(features.max(2)[0]), -1)


def point_clouds(wrap):
    model, accuracies, global_step = PointNet(), [], 0
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-4)

    @wrap
    def step(points, target):
        nonlocal global_step
        optimizer.zero_grad()
        points = points.data.numpy()
        for cloud in points:
            cloud[np.where(np.random.random(len(cloud)) < 0.2)[0]] = cloud[0]
            cloud *= np.random.uniform(0.8, 1.25)
            cloud += np.random.uniform(-0.1, 0.1, 3)
        scores = model(torch.Tensor(points).transpose(2, 1))
        loss = F.nll_loss(scores, target.long())
        hits = scores.data.max(1)[1].eq(target.long().data).cpu().sum()
        accuracies.append(hits.item() / float(len(points)))
        loss.backward()
        optimizer.step()
        global_step += 1

    for batch in DataLoader(TensorDataset(torch.randn(48, 16, 3), torch.randint(4, (48,)).int()), 6):
        step(*batch)
    return model.state_dict(), accuracies, global_step
