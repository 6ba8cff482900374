"""Train a Torch network through a stiff solve written in JAX.

A network predicts the rate constants of Robertson's reactions from the temperature. It
sees only the concentrations that result.
"""

import jax
import jax.numpy as jnp
import torch

import implicit_ad as iad
from implicit_ad.adapters.torch import to_torch

TIMES = [0.0, 1.0, 10.0, 100.0, 1000.0]
NOMINAL = torch.tensor([0.04, 3e7, 1e4], dtype=torch.float64)


def robertson(t, y, k):
    slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return jnp.stack([back - slow, slow - fast - back, fast])


@to_torch
@jax.vmap
def concentrations(rates):
    y0, solver = jnp.array([1.0, 0.0, 0.0]), iad.Rodas5P(rtol=1e-6, atol=1e-10)
    return iad.odeint(robertson, y0, TIMES, rates, solver=solver).value[1:]


def main():
    torch.manual_seed(0)
    temperature = torch.linspace(-1, 1, 8, dtype=torch.float64)[:, None]
    sensitivity = torch.tensor([1.0, 0.3, -0.5])
    observed = concentrations(NOMINAL * torch.exp(sensitivity * temperature))

    network = torch.nn.Sequential(
        torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3)
    ).double()
    optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
    losses = []
    for step in range(151):
        optimiser.zero_grad()
        predicted = concentrations(NOMINAL * network(temperature).exp())
        loss = (predicted / observed).log().square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        if step % 30 == 0:
            print(f"step {step:3}  loss {losses[-1]:.2e}")
    assert losses[-1] < losses[0] / 100


if __name__ == "__main__":
    main()
