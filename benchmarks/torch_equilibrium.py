"""The gradient of deep equilibrium layers written in Torch, beside TorchDEQ.

    python benchmarks/torch_equilibrium.py [dense] [convolutional]

Each side runs at its loosest tolerance whose gradient error is at most 1e-3.
"""

import copy
import sys

import numpy as np
import torch
from comparison import compare, relative_error
from torch import nn
from torchdeq import get_deq

import implicit_ad as iad
from implicit_ad.adapters.torch import fixed_point

MAX_ERROR = 1e-3
TOLERANCES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6)


class Dense(nn.Module):
    title = "Equilibrium layer from Torch, 128 × 256"

    def __init__(self):
        super().__init__()
        rng = np.random.default_rng(0)
        basis, _ = np.linalg.qr(rng.normal(size=(256, 256)))
        w = basis * np.linspace(-0.98, 0.98, 256) @ basis.T
        self.w = nn.Parameter(torch.tensor(w).float())
        self.register_buffer(
            "x", torch.tensor(0.03 * rng.normal(size=(128, 256))).float()
        )

    def forward(self, z):
        return torch.tanh(z @ self.w + self.x)


class Convolutional(nn.Module):
    title = "Convolutional equilibrium layer from Torch"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(32, 32, 3, padding=1)
        self.register_buffer("x", 0.3 * torch.randn(16, 32, 16, 16))

    def forward(self, z):
        return torch.tanh(1.4 * self.convolution(z) + self.x)


def gradient(layer, solve):
    def run():
        loss = solve(layer, torch.zeros_like(layer.x)).square().sum()
        return nn.utils.parameters_to_vector(
            torch.autograd.grad(loss, list(layer.parameters()))
        ).numpy()

    return run


def unrolled(layer, z):
    for _ in range(600 if isinstance(layer, Dense) else 100):
        z = layer(z)
    return z


def ours(tolerance=None):
    options = (
        {"solver": iad.Anderson(50 * tolerance, linear_solver=iad.Krylov(tolerance))}
        if tolerance
        else {}
    )
    return lambda layer, z: fixed_point(lambda z, _: layer(z), z, **options).value


def torchdeq(solver):
    def at(tolerance):
        limits = {"f_max_iter": 500, "b_max_iter": 500, "stop_mode": "rel"}
        solvers = {"f_solver": solver, "b_solver": solver}
        deq = get_deq(ift=True, f_tol=tolerance, b_tol=tolerance, **limits, **solvers)
        return lambda layer, z: deq(layer, z)[0][-1]

    return at


def race(layer):
    exact = gradient(copy.deepcopy(layer).double(), unrolled)()

    def loosest(at):
        for tolerance in TOLERANCES:
            run = gradient(layer, at(tolerance))
            if relative_error(run(), exact) <= MAX_ERROR:
                break
        return tolerance, run

    runs = {"ours": loosest(ours)[1], "ours, with no settings": gradient(layer, ours())}
    for solver in ("fixed_point_iter", "anderson"):
        tolerance, run = loosest(torchdeq(solver))
        runs[f"TorchDEQ {solver}, tolerance {tolerance:.0e}"] = run
    compare(layer.title, runs, exact, rounds=11)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["dense", "convolutional"]:
        race({"dense": Dense, "convolutional": Convolutional}[name]())
