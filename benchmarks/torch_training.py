"""A training step of models written for torchdiffeq, with only the import changed.

    python benchmarks/torch_training.py [spiral] [network] [latent] [flow] [block]
    python benchmarks/torch_training.py memory

Both sides have the same tolerances. All but the network are in float32, and errors are
against a tight solve in float64.
"""

import copy
import subprocess
import sys

import torch
import torchdiffeq
from comparison import compare, peak_gigabytes
from torch import nn

from implicit_ad.adapters.torch import odeint


def mlp(sizes, activation):
    pairs = zip(sizes, sizes[1:], strict=False)
    layers = [part for pair in pairs for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Model(nn.Module):
    """A field, with its start, its times and its tolerances."""

    tolerances = {}  # torchdiffeq's defaults

    def __init__(self, net, y0, t):
        super().__init__()
        self.net = net
        self.register_buffer("y0", y0)
        self.register_buffer("t", t)

    def forward(self, t, y):
        return self.net(y)

    def loss(self, solve):
        return (solve(self, self.y0, self.t) - self.y0.flip(0)).square().mean()


class Spiral(Model):
    title = "The spiral demo"

    def __init__(self):
        net, t = mlp([2, 50, 2], nn.Tanh), torch.linspace(0, 25, 1000)[:10]
        super().__init__(net, torch.randn(20, 1, 2), t)
        for weight in net.parameters():
            nn.init.normal_(weight, std=0.1)

    def forward(self, t, y):
        return self.net(y**3)


class Network(Model):
    title, tolerances = "A 64 × 16 network", {"rtol": 1e-6, "atol": 1e-8}

    def __init__(self):
        net = mlp([16, 64, 16], nn.Tanh)
        super().__init__(net, torch.randn(64, 16), torch.tensor([0.0, 2]))
        self.double()


class Latent(Model):
    title = "A latent ODE"

    def __init__(self):
        net = mlp([4, 20, 20, 4], lambda: nn.ELU(inplace=True))
        super().__init__(net, torch.randn(100, 4), torch.linspace(0, 3.8, 100))


class Flow(Model):
    title, tolerances = "A normalising flow", {"rtol": 1e-5, "atol": 1e-5}

    def __init__(self):
        net = mlp([3, 32, 32, 2], nn.Tanh)
        super().__init__(net, torch.randn(256, 2), torch.tensor([5.0, 0.0]))

    def forward(self, t, state):
        with torch.enable_grad():
            z = state[0].requires_grad_(True)
            rate = self.net(torch.cat([z, t.expand(len(z), 1)], 1))
            slopes = lambda i: torch.autograd.grad(rate[:, i].sum(), z, create_graph=True)
            trace = sum(slopes(i)[0][:, i] for i in range(2))
        return rate, -trace[:, None]

    def loss(self, solve):
        z, change = solve(self, (self.y0, self.y0.new_zeros(len(self.y0), 1)), self.t)
        return (z[-1].square().sum(1) / 2 + change[-1, :, 0]).mean()


class Block(Model):
    title, tolerances = "A convolutional block", {"rtol": 1e-3, "atol": 1e-3}

    def __init__(self):
        convolutions = nn.ModuleList(nn.Conv2d(65, 64, 3, padding=1) for _ in range(2))
        super().__init__(convolutions, torch.randn(32, 64, 6, 6), torch.tensor([0.0, 1]))
        self.norms = nn.ModuleList(nn.GroupNorm(32, 64) for _ in range(3))

    def forward(self, t, y):
        for norm, convolution in zip(self.norms, self.net, strict=False):
            y = torch.relu_(norm(y))
            y = convolution(torch.cat([torch.ones_like(y[:, :1]) * t, y], 1))
        return self.norms[-1](y)


MODELS = {x.__name__.lower(): x for x in (Spiral, Network, Latent, Flow, Block)}


def step(model, solve, **tolerances):
    """A call that gives the gradient of the loss, as one array."""
    given = model.tolerances | tolerances

    def run():
        loss = model.loss(lambda *problem: solve(*problem, **given))
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return nn.utils.parameters_to_vector(gradients).cpu().numpy()

    return run


def race(name):
    torch.manual_seed(0)
    model = MODELS[name]().to(torch.accelerator.current_accelerator(True) or "cpu")
    tight = 1e-7 if name == "block" else 1e-10
    exact = step(
        copy.deepcopy(model).double(), torchdiffeq.odeint, rtol=tight, atol=tight
    )
    runs = {"ours": step(model, odeint), "torchdiffeq": step(model, torchdiffeq.odeint)}
    if name == "block":  # to compare at equal error too
        for x in (1e-4, 1e-5):
            runs[f"torchdiffeq, {x:.0e}"] = step(
                model, torchdiffeq.odeint, rtol=x, atol=x
            )
    compare(f"{model.title}, from Torch", runs, exact(), 5 if name == "block" else 41)


def peaks(name, side, count):
    """In a process of its own: the peak after ten steps, and after `count`."""
    torch.manual_seed(0)
    run = step(MODELS[name](), odeint if side == "ours" else torchdiffeq.odeint)
    for i in range(1, int(count) + 1):
        run()
        if i in (10, int(count)):
            print(f"{name}, {side}, {i} steps: {peak_gigabytes():.3f} GB")


def memory():
    for job in ("network ours 1000", "block ours 10", "block torchdiffeq 10"):
        subprocess.run([sys.executable, __file__, "peaks", *job.split()], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["peaks"]:
        peaks(*sys.argv[2:])
    else:
        for name in sys.argv[1:] or MODELS:
            memory() if name == "memory" else race(name)
