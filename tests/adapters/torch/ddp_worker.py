"""One rank of the DistributedDataParallel test: `ddp_worker.py RANK FOLDER`."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import torch

from implicit_ad.adapters.torch import TorchModule


class Scale(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return self.weight * x


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=2
    )
    module = TorchModule(Scale(jnp.array(1.0 + rank)))
    model = torch.nn.parallel.DistributedDataParallel(module)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    history = []
    for _ in range(2):
        optimiser.zero_grad()
        model(torch.tensor(1.0 + rank)).square().backward()
        history.append((module.weight.item(), module.weight.grad.item()))
        optimiser.step()
    torch.save(history, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()
