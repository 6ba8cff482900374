"""A neural ODE written only in Torch: learn a damped rotation from its trajectories.

With `from torchdiffeq import odeint` in place of our import, it runs unchanged.
"""

import torch

from implicit_ad.adapters.torch import odeint


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Sequential(
            torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)
        )

    def forward(self, t, y):
        return self.network(y)


def main():
    torch.manual_seed(0)
    t, y0 = torch.linspace(0, 1, 5), torch.randn(32, 2)
    generator = torch.tensor([[-0.3, 2.0], [-2.0, -0.3]])
    observed = y0 @ torch.linalg.matrix_exp(t[:, None, None] * generator)

    field = Field()
    optimiser = torch.optim.Adam(field.parameters(), lr=0.03)
    losses = []
    for step in range(61):
        optimiser.zero_grad()
        loss = (odeint(field, y0, t, rtol=1e-3, atol=1e-4) - observed).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        if step % 10 == 0:
            print(f"step {step:2}  loss {losses[-1]:.2e}")
    assert losses[-1] < losses[0] / 20


if __name__ == "__main__":
    main()
