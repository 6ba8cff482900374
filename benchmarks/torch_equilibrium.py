"""The gradient of a deep equilibrium layer from Torch, beside TorchDEQ.

python benchmarks/torch_equilibrium.py
"""

import jax.numpy as jnp
import numpy as np
import torch
from comparison import compare, relative_error
from torchdeq import get_deq

import implicit_ad as iad
from implicit_ad.adapters.torch import fixed_point, to_torch

BATCH, WIDTH, MAX_ERROR = 128, 256, 1e-3

rng = np.random.default_rng(0)
basis, _ = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))
W = torch.tensor(basis * np.linspace(-0.98, 0.98, WIDTH) @ basis.T)
X = torch.tensor(0.03 * rng.normal(size=(BATCH, WIDTH)))


def gradient(solve, dtype=torch.float32):
    w, x = W.to(dtype).requires_grad_(), X.to(dtype)
    return lambda: torch.autograd.grad(solve(w, x).square().sum(), w)[0].numpy()


def unrolled(w, x):
    z = torch.zeros_like(x)
    for _ in range(600):
        z = torch.tanh(z @ w + x)
    return z


@to_torch
def in_jax(w, x):
    return iad.fixed_point(lambda z, _: jnp.tanh(z @ w + x), jnp.zeros_like(x)).value


def in_torch(w, x):
    return fixed_point(lambda z, _: torch.tanh(z @ w + x), torch.zeros_like(x)).value


def torchdeq(solver, tolerance):
    limits = {"f_max_iter": 500, "b_max_iter": 500, "stop_mode": "rel"}
    choices = {
        "f_solver": solver,
        "b_solver": solver,
        "f_tol": tolerance,
        "b_tol": tolerance,
    }
    deq = get_deq(ift=True, **limits, **choices)
    layer = lambda w, x: deq(lambda z: torch.tanh(z @ w + x), torch.zeros_like(x))[0][-1]
    return gradient(layer)


def loosest(solver, exact):
    """TorchDEQ at the loosest tolerance whose gradient is accurate enough."""
    for tolerance in (1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6):
        run = torchdeq(solver, tolerance)
        if relative_error(run(), exact) <= MAX_ERROR:
            break
    return f"TorchDEQ {solver}, tolerance {tolerance:.0e}", run


def main():
    exact = gradient(unrolled, torch.float64)()
    runs = {"ours": gradient(in_jax), "ours, Torch function": gradient(in_torch)}
    runs |= dict(loosest(solver, exact) for solver in ("fixed_point_iter", "anderson"))
    compare(f"Equilibrium layer from Torch, {BATCH} × {WIDTH}", runs, exact, rounds=21)


if __name__ == "__main__":
    main()
