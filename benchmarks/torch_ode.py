"""A stiff gradient from Torch, with a JAX field and a Torch field, beside torchdiffeq.

python benchmarks/torch_ode.py
"""

import functools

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

    called_back = functools.partial(odeint, compiled=False)
    runs = {
        "ours": in_torch(odeint, "rodas5p", 1e-6),
        "ours, JAX field": in_jax(1e-6),
        "ours, called back": in_torch(called_back, "rodas5p", 1e-6),
        "torchdiffeq dopri5": in_torch(torchdiffeq.odeint, "dopri5", 1e-6),
    }
    title = "ROBER to t = 2, from Torch"
    compare(title, runs, in_jax(1e-12)(), rounds=3)


if __name__ == "__main__":
    stiff()
