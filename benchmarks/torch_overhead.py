"""What the bridge adds to a tiny Torch operation, forward and backward.

python benchmarks/torch_overhead.py
"""

import resource
import statistics
import sys
import timeit

import jax.numpy as jnp
import torch
from summary import record
from timing import Timing, print_table

from implicit_ad.adapters.torch import to_torch

CALLS, ROUNDS, STEPS = 3, 2_000, 10_000


def main():
    x = torch.linspace(0.1, 0.8, 8, dtype=torch.float64, requires_grad=True)
    functions = {
        "native Torch": lambda x: torch.sin(x) * torch.sum(x**2),
        "to_torch": to_torch(lambda x: jnp.sin(x) * jnp.sum(x**2)),
    }
    runs = {
        name: lambda fn=fn: torch.autograd.grad(fn(x).sum(), x)
        for name, fn in functions.items()
    }
    torch.testing.assert_close(*(run() for run in runs.values()))
    seconds = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            seconds[name].append(timeit.timeit(run, number=CALLS) / CALLS)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    ours, native = (
        Timing(0, medians[name], None) for name in ("to_torch", "native Torch")
    )
    record("to_torch", {"ours": ours, "native Torch": native})
    print("sin(x) * sum(x^2) on 8 floats, forward and backward\n")
    print_table(
        [
            {
                "function": name,
                "warm": f"{1e6 * median:.0f} µs",
                "over native": f"{median / medians['native Torch']:.2f}",
            }
            for name, median in medians.items()
        ]
    )

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    timeit.timeit(runs["to_torch"], number=STEPS)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"\nPeak memory grew by {growth * unit / 1e6:.1f} MB in {STEPS:,} more steps.")


if __name__ == "__main__":
    main()
