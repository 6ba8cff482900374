"""Random programs of every operation that a kernel has, with awkward inputs.

A program is a function of its seed. It draws operations on a pool of arrays, so that one
array has several readers, and returns some of the pool.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOATS = [np.float32, np.float64]
INTEGERS = [
    np.int8,
    np.int16,
    np.int32,
    np.int64,
    np.uint8,
    np.uint16,
    np.uint32,
    np.uint64,
]
SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 40]
FLOAT_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, np.inf, -np.inf, np.nan]


def draw(rng, shape, dtype, edges=0.1):
    """Floats are quarters, so that sums and products are exact in any order."""
    if np.dtype(dtype) == np.bool_:
        return rng.random(shape) < 0.5
    if np.issubdtype(dtype, np.complexfloating):
        parts = [draw(rng, shape, np.finfo(dtype).dtype, 0) for _ in range(2)]
        return np.asarray(parts[0] + 1j * parts[1], dtype)
    if dtype in FLOATS:
        usual, special = rng.integers(-12, 13, shape) / 4, np.array(FLOAT_EDGES)
    else:
        info = np.iinfo(dtype)
        usual = rng.integers(max(info.min, -3), 9, shape).astype(dtype)
        special = np.array(
            [info.min, info.max, info.max - 1, 0, 1, info.bits, 100], dtype
        )
    return np.where(rng.random(shape) < edges, rng.choice(special, shape), usual).astype(
        dtype
    )


def random_shape(rng):
    while True:
        shape = tuple(int(n) for n in rng.choice(SIZES, rng.choice([0, 1, 1, 2, 2, 3])))
        if np.prod(shape) <= 700:
            return (0, *shape[1:]) if shape and rng.random() < 0.02 else shape


def tamed(x):
    """Small multiples of a quarter again, so that no later result depends on rounding."""
    if x.dtype.kind == "c":
        return lax.complex(tamed(x.real), tamed(x.imag))
    if x.dtype.kind != "f":
        return x
    return jnp.where(abs(x) < np.inf, jnp.clip(jnp.floor(4 * x) / 4, -4, 4), x)


class Program:
    def __init__(self, seed, pool, depth=0):
        self.rng, self.pool, self.depth = np.random.default_rng(seed), list(pool), depth

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def below(self, n):
        return int(self.rng.integers(n))

    def any(self, rank=0):
        """A recent array, of at least this rank."""
        fitting = [x for x in self.pool if x.ndim >= rank and (x.size or not rank)]
        if not fitting:
            return self.like((3, 5, 2)[:rank], self.choice(FLOATS))
        return fitting[-min(int(self.rng.geometric(0.3)), len(fitting))]

    def like(self, shape, dtype):
        """An array of this type: from the pool, made from it, or a constant."""
        same = [x for x in self.pool if x.shape == tuple(shape) and x.dtype == dtype]
        filled = [x for x in self.pool if x.size]
        if same and self.rng.random() < 0.6:
            return self.choice(same)
        if filled and self.rng.random() < 0.7:
            x = self.choice(filled)
            x = x.real if np.dtype(dtype).kind != "c" else x
            return jnp.resize(x, tuple(shape)).astype(dtype)
        return jnp.asarray(draw(self.rng, shape, dtype))

    def index(self, shape=()):
        return self.like(
            shape, self.choice([np.int32, np.int32, np.int64, np.uint32, np.int8])
        )

    def real(self, rank=0):
        return self.any(rank).real

    def grow(self, count):
        names = [name for name in dir(self) if name.startswith("op_")]
        for _ in range(count):
            results = getattr(self, self.choice(names))()
            self.pool += [x for x in jax.tree.leaves(results) if x.size <= 3000]
        return self

    def op_arithmetic(self):
        x = self.any()
        if x.dtype == bool:
            return self.choice(
                [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.max, lax.ge]
            )(x, ~self.like(x.shape, bool))
        y = self.like(self.choice([x.shape, x.shape, ()]), x.dtype)
        options = [lax.add, lax.sub, lambda x, y: tamed(x * y), lax.eq, lax.ne]
        if x.dtype.kind != "c":
            options += [lax.max, lax.min, lax.lt, lax.le, lax.gt, lax.ge, lax.rem]
            options += [
                lambda x, y: lax.clamp(y, x, y + 2),
                lambda x, y: jnp.where(x < y, x, -y),
            ]
        if x.dtype.kind in "iu":
            options += [lax.div, lax.shift_left, lax.shift_right_logical, lax.bitwise_xor]
            options += [lax.shift_right_arithmetic, lax.bitwise_and, lax.bitwise_or]
        return self.choice(options)(x, y)

    op_more_arithmetic = op_yet_more_arithmetic = op_arithmetic

    def op_unary(self):
        x = self.any()
        options = {
            "b": [jnp.logical_not],
            "c": [lax.neg, lax.conj, lax.real, lax.imag],
            "f": [
                lax.neg,
                lax.abs,
                lax.sign,
                lax.floor,
                lax.ceil,
                lax.round,
                jnp.round,
                lax.is_finite,
            ],
            "i": [
                lax.neg,
                lax.abs,
                lax.sign,
                lax.clz,
                lax.population_count,
                lax.bitwise_not,
            ],
            "u": [lax.sign, lax.clz, lax.population_count, lax.bitwise_not],
        }[x.dtype.kind]
        powers = [lambda x: tamed(x**3), lambda x: tamed(jnp.square(x))] * (
            x.dtype != bool
        )
        return self.choice(
            [*options, *powers, lax.optimization_barrier, lax.stop_gradient]
        )(x)

    def op_convert(self):
        dtype = self.choice(
            [*FLOATS, *FLOATS, *FLOATS, *INTEGERS, np.bool_, np.complex128]
        )
        x = self.real()
        if dtype == np.complex128:
            return lax.complex(
                *(finite(self.like(x.shape, np.float64)) for _ in range(2))
            )
        return tamed(x.astype(dtype))

    def op_select(self):
        x = self.any()
        cases = [x, *(self.like(x.shape, x.dtype) for _ in range(1 + self.below(3)))]
        which = self.like(self.choice([x.shape, ()]), np.int32)
        return lax.select_n(which > 1 if len(cases) == 2 else which % len(cases), *cases)

    def op_move(self):
        x = self.any(1)
        axis = self.below(x.ndim)
        first, cut = [self.below(n) for n in x.shape], self.below(x.shape[axis] + 1)
        return self.choice(
            [
                lambda: x.transpose(self.rng.permutation(x.ndim).tolist()),
                lambda: jnp.flip(x, axis),
                lambda: x.reshape(x.shape[::-1]),
                lambda: x.ravel(),
                lambda: lax.slice(x, first, x.shape, [1 + self.below(3) for _ in first]),
                lambda: jnp.split(x, [cut], axis),
                lambda: jnp.unstack(x, axis=axis)[:3],
                lambda: jnp.repeat(jnp.expand_dims(x, axis), 1 + self.below(4), axis),
                lambda: jnp.tile(x, 2),
                lambda: lax.broadcasted_iota(np.int32, x.shape, axis),
                lambda: lax.broadcasted_iota(np.int64, x.shape, axis),
            ]
        )()

    op_move_again = op_move

    def op_join(self):
        x = self.any(1)
        parts, axis = (
            [x, self.like(x.shape, x.dtype), x][: 2 + self.below(2)],
            self.below(x.ndim),
        )
        widths = [(self.below(5) - 1, self.below(3), self.below(2)) for _ in x.shape]
        padded = lambda *_: lax.pad(x, self.like((), x.dtype), widths)
        return self.choice([jnp.concatenate, jnp.stack, padded])(parts, axis)

    def op_dynamic(self):
        x, dtype = self.any(1), self.index().dtype
        window = [self.choice([1, n, 1 + self.below(n)]) for n in x.shape]
        starts = [self.like((), dtype) for _ in x.shape]
        options = {
            "allow_negative_indices": self.rng.random() < 0.3 and dtype.kind == "i"
        }
        old = lax.dynamic_slice(x, starts, window, **options)
        new = self.choice([self.like(window, x.dtype), jnp.flip(old)])
        return old, lax.dynamic_update_slice(x, new, starts[::-1], **options)

    op_dynamic_again = op_dynamic

    def _indexer(self, x):
        """No entry is written twice, since XLA may do that in any order."""
        axis, count = self.below(x.ndim), 1 + self.below(20)
        step = self.index().astype(np.int32) % 7 - 4
        return (slice(None),) * axis + (
            step + self.rng.permutation(count).astype(np.int32),
        )

    def op_gather(self):
        x, mode = self.any(1), self.choice(["clip", "fill", "promise_in_bounds"])
        shape = random_shape(self.rng)[:2]
        if self.below(3) == 0:
            return jnp.take_along_axis(
                x, self.index((*x.shape[:-1], 5)).astype(int), -1, mode=mode
            )
        where = tuple(
            self.index(shape).astype(int) for _ in range(1 + self.below(x.ndim))
        )
        return x.at[self.choice([where, self._indexer(x)])].get(mode=mode)

    def op_scatter(self):
        x = self.any(1)
        kinds = {"b": [], "c": ["add"]}.get(
            x.dtype.kind, ["add", "subtract", "min", "max"]
        )
        name = self.choice(["set", *kinds, *["multiply"] * (x.dtype.kind in "iu")])
        where = self._indexer(x) if name == "set" else (self.index((17,)).astype(int),)
        new = self.like(jax.eval_shape(lambda: x[where]).shape, x.dtype)
        mode = "drop" if name == "set" else self.choice(["drop", "clip"])
        return tamed(
            getattr(x.at[where], name)(new, mode=mode, wrap_negative_indices=False)
        )

    def op_reduce(self):
        x = self.real(1)
        axes = tuple(i for i in range(x.ndim) if self.below(2)) or (0,)
        # XLA's extremes of a large array skip NaN.
        sound = jnp.where(x == x, x, 0).astype(x.dtype)
        options = [
            lambda: tamed(x.sum(axes)),
            lambda: (sound.max(axes), sound.min(axes), jnp.sign(x + 0).prod(axes)),
            lambda: (x.argmax(axes[0]), x.argmin(axes[0])),
            lambda: ((x > 0).any(axes), (x > -3).all(axes)),
            lambda: tamed(jnp.cumsum(x, axes[0])),
            lambda: lax.cummax(sound + 0, axes[0], reverse=True),
            lambda: jnp.bitwise_xor.reduce(x.astype(np.int32), axes[0]),
            lambda: lax.reduce((x != 0, x == 1), (False, True), _either_and_both, axes),
        ]
        return self.choice(options)()

    op_reduce_again = op_reduce

    def op_sort(self):
        x = self.real(1)
        axis = self.below(x.ndim)
        fits = x.shape[axis] * x.size < 2**15 and x.shape[axis] <= 128
        return (jnp.sort(x, axis), jnp.argsort(x, axis)) if fits else ()

    def op_product(self):
        x = self.any(1)
        x = finite(x if x.dtype.kind in "fc" else x.astype(np.int32))
        order = self.rng.permutation(x.ndim).tolist()
        cut = self.below(x.ndim + 1)
        summed, batch = order[:cut], order[cut:][: self.below(2)]
        shape = [
            *(x.shape[i] for i in (*batch, *summed)),
            *[self.choice(SIZES)] * self.below(2),
        ]
        places = self.rng.permutation(len(shape)).tolist()
        y = finite(self.like([shape[i] for i in np.argsort(places)], x.dtype))
        numbers = (summed, places[len(batch) :][:cut]), (batch, places[: len(batch)])
        small = x.size * np.prod(shape[len(batch) + cut :]) < 30_000
        return tamed(lax.dot_general(x, y, numbers)) if small else ()

    def _inner(self, likes):
        """A function, which also reads the pool, to arrays like `likes`."""
        seed, count = self.below(2**31), 1 + self.below(5)

        def fn(*xs):
            inner = Program(seed, [*self.pool[-4:], *xs], self.depth + 1).grow(count)
            inner.pool = inner.pool[4:] or inner.pool
            return [inner.like(x.shape, x.dtype) for x in likes]

        return fn

    def op_control(self):
        if self.depth >= 2:
            return ()
        carry = [self.any() for _ in range(1 + self.below(3))]
        carry += [self.like(carry[0].shape, carry[0].dtype)] * self.below(2)
        body, which = self._inner(carry), self.index().astype(np.int32)
        rows = self.any(1)[:4]

        def step(carry, row):
            new = body(*carry, row)
            return new, new[0]

        return self.choice(
            [
                lambda: lax.fori_loop(0, which % 4, lambda i, xs: body(*xs, i), carry),
                lambda: lax.fori_loop(0, 3, lambda i, xs: body(*xs, i), carry),
                lambda: lax.scan(step, carry, rows, reverse=bool(self.below(2))),
                lambda: lax.cond(which > 2, body, lambda *xs: list(xs), *carry),
                lambda: lax.switch(
                    which, [body, self._inner(carry), self._inner(carry)], *carry
                ),
                lambda: jax.jit(body)(*carry),
                lambda: jax.vmap(lambda row: step(carry, row)[1])(rows),
            ]
        )()

    op_control_again = op_control


def _either_and_both(a, b):
    return a[0] | b[0], a[1] & b[1]


def finite(x):
    return jnp.where(jnp.isfinite(x), x, 1).astype(x.dtype)


def program(seed, members):
    """A function, and its inputs for so many `members`."""
    rng = np.random.default_rng([seed, 1])
    dtypes = [
        np.float64,
        np.int32,
        *(rng.choice([*FLOATS, *FLOATS, *INTEGERS]) for _ in range(2)),
    ]
    inputs = [draw(rng, (members, *random_shape(rng)), dtype) for dtype in dtypes]
    return functools.partial(_run, seed), inputs


def _run(seed, *inputs):
    grown = Program(seed, inputs).grow(14)
    return [grown.pool[-1], *(x for x in grown.pool if grown.below(3) == 0)]
