"""ODE gradients from Torch, with a JAX field and a Torch field, beside torchdiffeq.

python benchmarks/torch_ode.py [stiff] [neural]
"""

import functools
import sys

import jax.numpy as jnp
import torch
import torchdiffeq
from comparison import compare

import implicit_ad as iad
from implicit_ad.adapters.torch import odeint, to_torch


def gradient(solve, x):
    """A call that gives the gradient of `solve(x)`, a scalar, as a NumPy array."""
    return lambda: torch.autograd.grad(solve(x), x)[0].numpy()


def robertson(stack, y, k):
    slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return stack([back - slow, slow - fast - back, fast])


def stiff():
    # The usual end is 1e5, which an explicit method would take days to reach.
    t = torch.tensor([0.0, 2.0], dtype=torch.float64)
    y0 = torch.tensor([1.0, 0.0, 0.0], dtype=torch.float64)
    log_k = torch.tensor([0.04, 3e7, 1e4], dtype=torch.float64).log().requires_grad_()

    def in_jax(rtol):
        @to_torch
        def solve(log_k, y0, t):
            field = lambda t, y, k: robertson(jnp.stack, y, k)
            solver = iad.Rodas5P(rtol, 1e-4 * rtol)
            return iad.odeint(field, y0, t, jnp.exp(log_k), solver=solver).value

        return gradient(lambda log_k: solve(log_k, y0, t)[-1, 0].log(), log_k)

    def in_torch(solve, method, rtol):
        def loss(log_k):
            k = log_k.exp()
            field = lambda t, y: robertson(torch.stack, y, k)
            ys = solve(field, y0, t, rtol=rtol, atol=1e-4 * rtol, method=method)
            return ys[-1, 0].log()

        return gradient(loss, log_k)

    runs = {
        "ours": in_jax(1e-6),
        "ours, Torch field": in_torch(odeint, "rodas5p", 1e-6),
        "torchdiffeq dopri5": in_torch(torchdiffeq.odeint, "dopri5", 1e-6),
    }
    title = "ROBER to t = 2, from Torch"
    compare(title, runs, in_jax(1e-12)(), rounds=3)


def neural():
    torch.manual_seed(0)
    t = torch.tensor([0.0, 2.0], dtype=torch.float64)
    y0 = torch.randn(64, 16, dtype=torch.float64)
    weights = (torch.randn(2, 16, 64, dtype=torch.float64) / 4).requires_grad_()
    network = lambda tanh, y, w: tanh(y @ w[0]) @ w[1].T / 2

    @to_torch
    def in_jax(w, y0, t):
        field = lambda t, y, w: network(jnp.tanh, y, w)
        return iad.odeint(field, y0, t, w, solver=iad.Tsit5(1e-6, 1e-8)).value

    def in_torch(solve, rtol):
        def loss(w):
            field = lambda t, y: network(torch.tanh, y, w)
            return solve(field, y0, t, rtol=rtol, atol=rtol / 100)[-1].square().sum()

        return gradient(loss, weights)

    with_tolerance = functools.partial(in_torch, torchdiffeq.odeint)
    runs = {
        "ours": gradient(lambda w: in_jax(w, y0, t)[-1].square().sum(), weights),
        "ours, Torch field": in_torch(odeint, 1e-6),
        "torchdiffeq dopri5": with_tolerance(1e-7),
    }
    title = "Neural ODE, 64 × 16, from Torch"
    compare(title, runs, with_tolerance(1e-12)(), rounds=9)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["stiff", "neural"]:
        {"stiff": stiff, "neural": neural}[name]()
