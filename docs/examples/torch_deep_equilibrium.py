"""A deep equilibrium classifier for handwritten digits, trained from Torch.

Its hidden state is the fixed point of one layer. The 8 x 8 images come with
scikit-learn, which the `dev` extra installs.
"""

import torch
from sklearn.datasets import load_digits

from implicit_ad.adapters.torch import fixed_point


class Equilibrium(torch.nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.inject = torch.nn.Linear(64, width)
        self.recurrent = torch.nn.Linear(width, width, bias=False)
        self.read = torch.nn.Linear(width, 10)

    def forward(self, images):
        x = self.inject(images)
        # A norm below one makes the layer a contraction, with a single fixed point.
        weight = self.recurrent.weight
        weight = 0.8 * weight / torch.linalg.matrix_norm(weight, 2)
        solution = fixed_point(
            lambda z, _: torch.tanh(z @ weight.T + x),
            torch.zeros_like(x),
            batch_axis=0,
            max_steps=50,
            accept_unconverged=True,
        )
        return self.read(solution.value)


def main():
    torch.manual_seed(0)
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images = images.float() / 8 - 1
    # Batches of one size, the test set included, since each new shape compiles again.
    *training, test = torch.randperm(len(images))[:1792].view(7, 256)

    model = Equilibrium()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(10):
        for batch in training:
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimiser.step()
        print(f"epoch {epoch}  loss {loss.item():.3f}")
    accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
    print(f"accuracy on {len(test)} held-out digits: {accuracy:.1%}")
    assert accuracy > 0.9


if __name__ == "__main__":
    main()
