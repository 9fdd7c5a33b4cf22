"""Complex tensors and the Fourier transforms. test_operator_database.py has more of their operators."""

import copy

import pytest
import torch
from torch import fft, nn
from torch.utils.checkpoint import checkpoint

import gradplan
from eager_reference import run_step
from following import Program, assert_follows_eager
from two_orders import assert_matches_eager, assert_same, complex_, real, simulator, target  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)


def rotary(z, w, x):
    turns = torch.polar(torch.ones_like(x[:, :2]), x[:, 2:])
    return torch.view_as_real(torch.view_as_complex(x.view(3, 2, 2)) * turns).flatten(1)


def writes(z, w, x):
    z[1:, ::2] = w[:2, :2] * 2j
    z.real.mul_(x.sin().detach())
    z.imag[0] = 3
    w.real = 2 * w.imag
    z.conj()[2].add_(w[0])
    torch.view_as_real(z)[..., 0].sin_()
    torch.view_as_complex(x.view(3, 2, 2)).mul_(1 - 1j)
    z[x > 1] = 1j
    return z, x


def resolved(z, w, x):
    copy = z.conj().resolve_conj()
    copy.mul_(w)
    return z, torch.view_as_real(copy), z.conj().imag * 1


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, w):
        ctx.save_for_backward(z, w)
        return z * w

    @staticmethod
    def backward(ctx, grad):
        z, w = ctx.saved_tensors
        return 2 * grad * w.conj(), grad * z.conj()


def by_an_activation(z, w, x):
    hidden = z * x
    return torch.autograd.grad((hidden.exp() * w).abs().sum(), hidden, create_graph=True)


CASES = {
    "rotary": rotary,
    "arithmetic": lambda z, w, x: (
        z * w - x,
        2 / z + 1j * x,
        z / w,
        x / w,
        (z - 3j) ** 3,
        z.add(w, alpha=1j),
    ),
    "functions": lambda z, w, x: (z.exp(), z.log(), z.sqrt(), z.abs(), z.angle(), z.sgn(), z.tanh(), z**w),
    "products": lambda z, w, x: (z @ w.mH, torch.einsum("ij,kj,kl->il", z, w, z), torch.vdot(z[0], w[0])),
    "reductions": lambda z, w, x: (z.sum(0), z.mean(), z.cumsum(1), z.norm(), z.var(1), z == w),
    "movement": lambda z, w, x: (torch.cat([z, x]).T[[3, 0]], torch.where(x > 0, z, 2j), *z.split(3, 1)),
    "conversions": lambda z, w, x: (x.to(z.dtype), torch.ones_like(z) + torch.tensor([1j, 2, 3, 4]) * z),
    "writes": writes,
    "resolved": resolved,
    "custom_function": lambda z, w, x: Rotate.apply(z.sin(), w) * x,
    "checkpoint": lambda z, w, x: checkpoint(lambda a: (a * w).exp(), z * x, use_reentrant=False) * z,
    "by_an_activation": by_an_activation,
    "func_grad": lambda z, w, x: torch.func.grad(lambda a: (a * w).sin().abs().sum())(z),
}


@pytest.mark.parametrize("name", CASES)
def test_operators(name, target):
    inputs = [complex_(3, 4), complex_(3, 4, seed=1), real(3, 4)]
    assert_matches_eager(CASES[name], inputs, target=target)


def test_cond_chooses_between_complex_tensors():
    def choose(z):
        return torch.cond(z.real.sum() > 0, lambda a: a * a, lambda a: a.exp(), (z * 1j,))

    def reference(z):
        return (z * 1j) ** 2 if z.real.sum() > 0 else (z * 1j).exp()

    assert_matches_eager(choose, [complex_(5)], [-complex_(5)], reference=reference)


def test_zeros_and_extremes():
    z = torch.tensor(
        [0, complex(-0.0, 0), -4, complex(-4, -0.0), 1e200 + 1e200j, 1e-200j], dtype=torch.complex128
    )
    assert_matches_eager(lambda z: (z.abs().clamp(max=9), z.angle(), z.sgn()), [z[:4]], order=1)
    step = gradplan.compile_function(lambda z: (z.abs(), z.sqrt(), z[2:] / z[2:].conj()), (z,))
    torch.testing.assert_close(step(z), (z.abs(), z.sqrt(), z[2:] / z[2:].conj()), rtol=1e-12, atol=0)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(3, 2, 2, dtype=torch.complex128).permute(1, 2, 0))
        self.mix = nn.Linear(2, 2, dtype=torch.complex128)

    def forward(self, x):
        spectrum = torch.einsum("bik,iok->bko", fft.rfft(x)[..., :3], self.modes)
        return fft.irfft(self.mix(spectrum).mT, 8).sin().sum()


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adamax", "Adadelta", "NAdam"]
)
def test_complex_parameters_train(name, target):
    def build():
        model = Spectral()
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.05, weight_decay=0.1)

        def step(x):
            optimizer.zero_grad()
            loss = model(x)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss

        return Program(step, model, [optimizer])

    assert_follows_eager(build, lambda: (torch.randn(4, 2, 8, dtype=torch.float64),), steps=3, target=target)


def test_jit_takes_reads_and_gives_complex_tensors():
    def step(z, scale):
        w = z * scale
        seen = w.sum().item(), w.tolist()
        z.imag.zero_()
        return w, w.conj(), w.real, torch.tensor(seen[0]), torch.tensor(seen[1])

    compiled = gradplan.jit(step)
    for scale in 0.5, 1.5, 2.5:
        for view in torch.conj, torch.t:
            ours, eagers = complex_(9, 9), complex_(9, 9)
            results, expected = compiled(view(ours), scale), step(view(eagers), scale)
            results[0].add_(1j), expected[0].add_(1j)
            assert_same([ours, *results], [eagers, *expected], 1e-6)
    assert gradplan.explain(compiled).compiled_calls >= 3


def test_a_jit_module_stays_differentiable():
    model, x = Spectral(), real(4, 2, 8)
    twin = copy.deepcopy(model)
    gradplan.jit(model)(x).backward()
    twin(x).backward()
    assert_same([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()], 1e-9)


def test_complex_noise_has_unit_variance():
    step = gradplan.jit(lambda z: (torch.randn_like(z), torch.rand(4000, dtype=z.dtype)))
    normal, uniform = step(torch.zeros(4000, dtype=torch.complex64))
    assert gradplan.explain(step).compiled_calls == 1
    assert normal.real.var() == pytest.approx(0.5, abs=0.05)
    assert normal.imag.var() == pytest.approx(0.5, abs=0.05)
    assert uniform.mean() == pytest.approx(0.5 + 0.5j, abs=0.03)


def test_a_saved_plan_keeps_complex_tensors_as_pairs(tmp_path):
    model, x = Spectral(), real(4, 2, 8)
    results = run_step(gradplan.compile(model, (x,)), [x], tmp_path)
    model(x).backward()
    assert_same(results["grad.modes"], torch.view_as_real(model.modes.grad), 1e-9)
    assert_same(results["modes"], torch.view_as_real(model.modes), 0)


# Short; two stages; a prime factor; three stages; a prime that needs a convolution; and twice such a one.
@pytest.mark.parametrize("length", [1, 2, 15, 64, 65, 256, 2 * 67, 4200, 263, 2 * 263])
def test_transforms_of_any_length(length, target):
    def transforms(z, x):
        return fft.fft(z, norm="ortho"), fft.ifft(z), fft.rfft(x, norm="forward"), fft.irfft(z, length)

    assert_matches_eager(transforms, [complex_(2, length), real(2, length)], target=target, order=1)


def stft_and_back(z, x):
    window = torch.hann_window(8, dtype=x.dtype) + x.detach().flatten()[:8] / 100
    spectrum = torch.stft(x.flatten(1), 8, 2, window=window, return_complex=True)
    return spectrum, torch.istft(spectrum * spectrum.abs(), 8, 2, window=window)


TRANSFORMS = {
    "n_dimensions": lambda z, x: (fft.fftn(z, dim=(0, 2)), fft.ifft2(x, s=(3, 8)), fft.fft2(x).real),
    "real": lambda z, x: (fft.rfft2(x, norm="ortho"), fft.irfftn(z, s=(2, 5, 7)), fft.rfft(x, 7, dim=1)),
    "hermitian": lambda z, x: (fft.hfft(z), fft.ihfft2(x)),
    "shifts": lambda z, x: fft.ifftshift(fft.fftshift(z) * fft.fftfreq(6, dtype=x.dtype), -1),
    "stft": stft_and_back,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, target):
    assert_matches_eager(TRANSFORMS[name], [complex_(2, 4, 6), real(2, 4, 6)], target=target)


@pytest.mark.parametrize("length", [6, 400])
def test_a_negative_real_term_has_the_angle_pi(length):
    assert_matches_eager(lambda x: fft.rfft(x).angle(), [real(20, length)], order=0)


def test_a_long_transform_is_accurate_and_cheap():
    x = torch.randn(4, 1 << 16, dtype=torch.complex64)
    step = gradplan.compile_function(lambda x: fft.fft(x), (x,))
    exact = fft.fft(x.cdouble())
    assert (step(x) - exact).norm() < 5e-7 * exact.norm()
    assert step.report["entries"]["train"]["flops"] < 100 * x.numel() * 16


@pytest.mark.cuda
def test_tf32_does_not_reach_a_transform(simulator, request):
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    assert_matches_eager(fft.rfft, [real(64, 64).float()], target="cuda", order=1, tolerance=1e-5)


def test_istft_checks_that_its_windows_overlap():
    step = gradplan.compile_function(
        lambda z, window: torch.istft(z, 8, 8, window=window), (complex_(5, 3), real(8))
    )
    with pytest.raises(gradplan.DataError, match=r"test_complex.py.*leave a gap"):
        step(complex_(5, 3), torch.hann_window(8, dtype=torch.float64))
