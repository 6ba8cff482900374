"""Checks that need several devices, which a process must ask for before it starts JAX.

`test_sharding.py` runs this file. Arguments name the checks to run; the default is all.
"""

import json
import re
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import implicit_ad as iad

N = 1024


def make_mesh(kind):
    return jax.make_mesh((jax.device_count(),), ("x",), axis_types=(kind,))


def split(x, mesh):
    return jax.make_array_from_callback(
        x.shape, NamedSharding(mesh, P("x")), x.__getitem__
    )


def run_sharded(solve, p, shared, exact):
    """Check solve(p, shared) and the gradients of its sum, and that none is gathered."""

    def loss(p, shared):
        value = solve(p, shared)
        return value.sum(), value

    both = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(p, shared).compile()
    for line in re.findall(r"= (.*) all-gather", both.as_text()):
        sizes = [np.prod(json.loads(shape)) for shape in re.findall(r"\[[\d,]+\]", line)]
        assert max(sizes) < p.size, line
    assert "python_cpu_callback" not in both.as_text() or "raise" in solve.__name__
    (in_p, in_shared), value = both(p, shared)
    for found, right in zip((value, in_p), exact[:2], strict=True):
        assert found.sharding.is_equivalent_to(p.sharding, p.ndim)
        for shard in found.addressable_shards:
            np.testing.assert_allclose(shard.data, right[shard.index], rtol=1e-6)
    np.testing.assert_allclose(in_shared.addressable_data(0), exact[2], rtol=1e-6)


def cubic(p, s, throw=False):
    return iad.root_find(lambda y, p: y**3 + s * y - p, jnp.ones(2), p, throw=throw).value


def cubic_case():
    y = np.linspace(0.5, 30, 16).reshape(8, 2)
    slope = 3 * y**2 + 2
    return y**3 + 2 * y, (y, 1 / slope, -(y / slope).sum())


def decay(p, s):
    # The input in time adds up to one.
    field = lambda t, y, p: -s * p * y**2 * (1 + jnp.cos(jnp.pi * t * (p > 0)))
    solver = iad.Rodas5P(1e-9, 1e-11)
    return iad.odeint(field, jnp.ones(2), [0, 1], p, solver=solver, throw=False).value[-1]


def decay_case():
    # The members take very different numbers of steps.
    p = np.geomspace(0.01, 100, 16).reshape(8, 2)
    y = 1 / (1 + 2 * p)
    return p, (y, -2 * y**2, -(p * y**2).sum())


def dosed(p, s):
    """Only the dose differs between the members."""
    field, dose = lambda t, y, p: -s * y, lambda i, t, y, p: y + p
    options = {"jumps": [0.5], "on_jump": dose, "solver": iad.Tsit5(), "throw": False}
    return iad.odeint(field, jnp.zeros(2), [0, 1], p, **options).value[-1]


def dosed_case():
    p = np.linspace(1, 3, 16).reshape(8, 2)
    return p, (p / np.e, np.full_like(p, 1 / np.e), -p.sum() / (2 * np.e))


def run_batch(member, case, kind):
    p, exact = case()
    mesh = make_mesh(kind or AxisType.Auto)
    solve = lambda p, s: jax.vmap(member, (0, None))(p, s)
    if kind is None:
        solve = jax.shard_map(solve, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    solve.__name__ = member.__name__
    run_sharded(solve, split(p, mesh), 2.0, exact)


def ring_case():
    """s u + u^3 - (0.6 u[i - 1] + 0.3 u[i + 1]) = p on a ring, for s = 2."""
    u = 1 + np.sin(np.arange(N) / 7) / 2
    shift = scipy.sparse.eye_array(N, k=-1) + scipy.sparse.eye_array(N, k=N - 1)
    coupling = 0.6 * shift + 0.3 * shift.T
    jacobian = scipy.sparse.diags_array(2 + 3 * u**2) - coupling
    adjoint = scipy.sparse.linalg.spsolve(jacobian.T.tocsc(), np.ones(N))
    return 2 * u + u**3 - coupling @ u, (u, adjoint, -adjoint @ u)


def halo_roll(u, by):
    count = jax.lax.axis_size("x")
    pairs = [(i, (i + by) % count) for i in range(count)]
    edge = jax.lax.ppermute(u[-1:] if by == 1 else u[:1], "x", pairs)
    return jnp.concatenate([edge, u[:-1]] if by == 1 else [u[1:], edge])


def run_ring(kind, problem):
    p, exact = ring_case()
    mesh = make_mesh(kind or AxisType.Auto)
    specs = {"mesh": mesh, "in_specs": P("x"), "out_specs": P("x")}
    coupling = lambda u, roll=halo_roll: 0.6 * roll(u, 1) + 0.3 * roll(u, -1)
    if kind is AxisType.Auto:
        neighbours = lambda u: coupling(u, jnp.roll)
    else:
        neighbours = coupling if kind is None else jax.shard_map(coupling, **specs)

    def solve(p, s):
        # On JAX 0.12 `zeros_like(p)` is not split, and `shard_map` would refuse it.
        return problem(lambda u, p: s * u + u**3 - neighbours(u) - p, 0 * p, p)

    if kind is None:
        solve = jax.shard_map(solve, **specs | {"in_specs": (P("x"), P())})
    run_sharded(solve, split(p, mesh), 2.0, exact)


def as_root(fn, u0, p):
    sol = iad.root_find(fn, u0, p, throw=False)
    assert sol.stats["linear_solver"] == "krylov"
    return sol.value


def as_fixed_point(fn, u0, p):
    return iad.fixed_point(lambda u, p: u - 0.1 * fn(u, p), u0, p, throw=False).value


def as_preconditioned_root(fn, u0, p):
    krylov = iad.Krylov(preconditioner=lambda u, p: lambda v: v / (2 + 3 * u**2))
    solver = iad.Newton(linear_solver=krylov)
    return iad.root_find(fn, u0, p, solver=solver, throw=False).value


def as_long_integration(fn, u0, p):
    field, solver = lambda t, u, p: -fn(u, p), iad.Tsit5(1e-9, 1e-11)
    sol = iad.odeint(field, u0, [0, 20], p, solver=solver, max_steps=512, throw=False)
    return sol.value[-1]


def cubic_that_may_raise(p, s):
    return cubic(p, s, throw=True)


def closed_over_cubic(p, s):
    return iad.root_find(lambda y, _: y**3 + s * y - p, jnp.ones(2), throw=False).value


def cubic_by_the_rule(p, s):
    radical = jnp.sqrt(p**2 / 4 + s**3 / 27)
    cardano = lambda *_: (jnp.cbrt(p / 2 + radical) + jnp.cbrt(p / 2 - radical), None)
    return iad.implicit_jvp(
        cardano, lambda y, _, p, __: y**3 + s * y - p, p, throw=False
    )[0]


def run_minimum():
    """The minimum of a sum over all devices, coupled through the total of y."""
    mesh, p = make_mesh(AxisType.Auto), np.linspace(1, 2, 16)

    def solve(p, s):
        total = lambda x: jax.lax.psum(x.sum(), "x")
        objective = lambda y, p: total((y - p) ** 2) + s * total(y) ** 2 / 64
        return iad.minimise(objective, jnp.zeros_like(p), p, throw=False).value

    solve = jax.shard_map(solve, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    total = p.sum() / 1.5
    exact = p - total / 32, np.full(16, 1 / 1.5), -total / 6
    run_sharded(solve, split(p, mesh), 2.0, exact)


KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit, "manual": None}
CHECKS = {
    **{f"roots-{k}": (run_batch, cubic, cubic_case, v) for k, v in KINDS.items()},
    **{f"odes-{k}": (run_batch, decay, decay_case, v) for k, v in KINDS.items()},
    **{f"large-{k}": (run_ring, v, as_root) for k, v in KINDS.items()},
    "raising-manual": (run_batch, cubic_that_may_raise, cubic_case, None),
    "raising-explicit": (run_batch, cubic_that_may_raise, cubic_case, AxisType.Explicit),
    "closure-explicit": (run_batch, closed_over_cubic, cubic_case, AxisType.Explicit),
    "rule-manual": (run_batch, cubic_by_the_rule, cubic_case, None),
    "fixed-point-manual": (run_ring, None, as_fixed_point),
    "preconditioned-manual": (run_ring, None, as_preconditioned_root),
    "ode-manual": (run_ring, None, as_long_integration),
    "doses-manual": (run_batch, dosed, dosed_case, None),
    "minimum-manual": (run_minimum,),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    if sys.argv[1:2] == ["--join"]:
        address, rank = sys.argv[2:4]
        del sys.argv[1:4]
        jax.config.update("jax_num_cpu_devices", 1)
        jax.distributed.initialize(
            address, 2, int(rank), coordinator_bind_address=address
        )
    else:
        jax.config.update("jax_num_cpu_devices", 4)
    for name in sys.argv[1:] or CHECKS:
        check, *arguments = CHECKS[name]
        try:
            check(*arguments)
            print("passed", name, flush=True)
        except Exception:
            traceback.print_exc()
