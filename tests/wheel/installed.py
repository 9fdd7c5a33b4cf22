"""What tools/wheel-check runs in an environment that has gradplan installed."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import gradplan


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


prefix, package = Path(sys.prefix), Path(gradplan.__file__).parent
assert package.is_relative_to(prefix), package
for binary in (*package.rglob("*.so"), prefix / "bin/gradplan", prefix / "bin/gradplan-run"):
    for name, path in re.findall(r"(\S+) => (\S+)", output_of("ldd", binary)):
        is_everywhere = re.match(r"lib(c|m|dl|rt|pthread|z|gcc_s)\.so", name)
        assert is_everywhere and re.match("(/usr)?/lib", path), f"{binary} needs {path}"

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
x = torch.randn(64, 4)
y = x.sum(1, keepdim=True).sin()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
step = gradplan.compile(model, (x, y), optimizer=optimizer, loss=nn.MSELoss())
losses = [step(x, y).item() for _ in range(200)]
assert losses[-1] < losses[0] / 10, losses


def train(x, y):
    loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


jitted = gradplan.jit(train)
later = [jitted(x, y) for _ in range(50)]
assert later[-1] < losses[-1], later
assert gradplan.explain(jitted).eager_calls == 0

step.save("train.gplan")
np.save("x.npy", x.numpy())
np.save("y.npy", y.numpy())
printed = output_of("gradplan-run", "train.gplan", "--input", "input=x.npy", "--input", "target=y.npy")
assert np.isclose(float(printed.removeprefix("loss: ")), step(x, y).item(), rtol=1e-5), printed

for target in ("cpu", "cuda"):
    output_of("gradplan", "compile", "gradient_penalty.json", "--target", target, "-o", "json.gplan")
report = output_of("gradplan", "doctor")
assert f"gradplan {gradplan.__version__}, {package}" in report, report
print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.4f}")
