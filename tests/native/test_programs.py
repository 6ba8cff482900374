"""A kernel computes what XLA does, alone and in lanes. `--long` runs many more seeds."""

import jax
import numpy as np

from tests.native.programs import program
from tests.native.running import in_kernel, in_lanes, one_by_one

SEEDS = {"quick": 24, "long": 600}


def test_a_random_program(seed):
    members = (2, 3, 8, 19)[seed % 4]
    fn, inputs = program(seed, members)
    batched = [True, *(bool(seed >> (2 + i) & 1) for i in range(3))]
    inputs = [x if own else x[0] for x, own in zip(inputs, batched, strict=True)]
    member = lambda i: [
        x[i] if own else x for x, own in zip(inputs, batched, strict=True)
    ]
    by_xla, alone = jax.jit(fn), in_kernel(fn)
    together = jax.device_get(in_lanes(fn, batched, threads=seed % 3 == 0)(*inputs))
    for i in range(members):
        found, expected = alone(*member(i)), by_xla(*member(i))
        if not all(
            np.array_equal(*pair, equal_nan=True)
            for pair in zip(found, expected, strict=True)
        ):
            # XLA's fusions have faults of their own, such as an unclamped index.
            expected = one_by_one(jax.make_jaxpr(fn)(*member(i)), member(i))
        for x, y, z in zip(expected, found, together, strict=True):
            np.testing.assert_array_equal(y, x, "alone", strict=True)
            np.testing.assert_array_equal(z[i], x, "in lanes", strict=True)
