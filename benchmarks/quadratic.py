"""A batch of quadratic programs, value and gradient, beside qpax and cvxpylayers.

    python benchmarks/quadratic.py [jax] [torch] [obstacle]

Ours are posed as plain functions. The gradient is in the linear term.
"""

import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from comparison import compare, peak_gigabytes
from timing import once

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

BATCH, UNKNOWNS, EQUALITIES, INEQUALITIES = 128, 20, 5, 40


def programs():
    """`q`, and the factor of `Q`, `A`, `b`, `G` and `h`, with a point strictly inside."""
    rng = np.random.default_rng(0)
    normal = lambda *shape: rng.normal(size=(BATCH, *shape))
    root = normal(UNKNOWNS, UNKNOWNS) / UNKNOWNS**0.5
    factor = np.linalg.cholesky(root @ root.mT + 0.1 * np.eye(UNKNOWNS)).mT
    a, g, y = (
        normal(EQUALITIES, UNKNOWNS),
        normal(INEQUALITIES, UNKNOWNS),
        normal(UNKNOWNS),
    )
    h = np.matvec(g, y) + rng.uniform(size=(BATCH, INEQUALITIES))
    return normal(UNKNOWNS), factor, a, np.matvec(a, y), g, h


def ours(q, hessian, a, b, g, h):
    return iad.minimise(
        lambda y, _: y @ hessian @ y / 2 + q @ y,
        jnp.zeros_like(q),
        equalities=lambda y, _: a @ y - b,
        inequalities=lambda y, _: g @ y - h,
    ).value


def with_qpax(tolerance):
    import qpax

    options = {"solver_tol": tolerance, "target_kappa": tolerance}
    return lambda q, hessian, *rest: qpax.solve_qp_primal(hessian, q, *rest, **options)


def gradient(solve):
    q, factor, *rest = map(jnp.asarray, programs())
    inputs = q, factor.mT @ factor, *rest
    both = jax.jit(jax.value_and_grad(lambda *xs: jnp.sum(jax.vmap(solve)(*xs) ** 2)))
    return lambda: both(*inputs)[1]


def exact():
    """From the equations of each active set, which SciPy's nonnegative fit of the dual
    finds."""
    import scipy.linalg
    import scipy.optimize

    gradients = []
    for q, factor, a, b, g, h in zip(*programs(), strict=True):
        basis, y0 = scipy.linalg.null_space(a), np.linalg.lstsq(a, b)[0]
        hessian = factor.T @ factor
        whiten = basis @ np.linalg.inv(np.linalg.cholesky(basis.T @ hessian @ basis)).T
        free = y0 - whiten @ whiten.T @ (hessian @ y0 + q)
        dual = np.vstack([-(g @ whiten).T, g @ free - h])
        active = scipy.optimize.nnls(dual, np.eye(len(dual))[-1])[0] > 0
        rows, zeros = np.vstack([a, g[active]]), np.zeros(len(a) + active.sum())
        kkt = np.block([[hessian, rows.T], [rows, np.diag(zeros)]])
        y = np.linalg.solve(kkt, np.r_[-q, b, h[active]])[:UNKNOWNS]
        gradients.append(-np.linalg.solve(kkt, np.r_[2 * y, zeros])[:UNKNOWNS])
    return np.array(gradients)


def first_call(name):
    run = gradient(ours if name == "ours" else with_qpax(1e-5))
    start = time.process_time()
    once(run)
    print(f"First call of {name}: {time.process_time() - start:.1f} s of CPU time")


def in_jax():
    peers = {f"qpax to {t:.0e}": gradient(with_qpax(t)) for t in (1e-5, 1e-8)}
    compare("128 quadratic programs", {"ours": gradient(ours), **peers}, exact())
    for name in ("ours", "qpax"):
        subprocess.run([sys.executable, __file__, "first", name], check=True)


def in_torch():
    import cvxpy as cp
    import torch
    from cvxpylayers.torch import CvxpyLayer

    from implicit_ad.adapters.torch import minimise

    q, factor, a, b, g, h = data = [torch.tensor(x) for x in programs()]
    q.requires_grad_()
    hessian = factor.mT @ factor

    def one(q, hessian, a, b, g, h):
        return minimise(
            lambda y, _: y @ hessian @ y / 2 + q @ y,
            torch.zeros_like(q),
            equalities=lambda y, _: a @ y - b,
            inequalities=lambda y, _: g @ y - h,
        ).value

    y, p = cp.Variable(UNKNOWNS), [cp.Parameter(x.shape[1:]) for x in data]
    objective = cp.Minimize(cp.sum_squares(p[1] @ y) / 2 + p[0] @ y)
    problem = cp.Problem(objective, [p[2] @ y == p[3], p[4] @ y <= p[5]])
    pull = lambda solve: lambda: torch.autograd.grad(solve().square().sum(), q)[0].numpy()
    runs = {"ours": pull(lambda: torch.vmap(one)(q, hessian, a, b, g, h))}
    for solver in ("MOREAU", "DIFFCP"):
        layer = CvxpyLayer(problem, parameters=p, variables=[y], solver=solver)
        runs[f"cvxpylayers, {solver}"] = pull(lambda layer=layer: layer(*data)[0])
    compare("128 quadratic programs, from Torch", runs, exact(), rounds=3)


def obstacle(m=128):
    def forces(u, load):
        p = jnp.pad(u, 1)
        neighbours = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
        return (4 * u - neighbours) * (m + 1) ** 2 + load

    x = np.linspace(0, 1, m + 2)[1:-1]
    floor = 0.1 * np.outer(np.sin(9 * x), np.sin(4 * x)) - 0.05
    solve = lambda floor: iad.complementarity(
        forces, 0 * floor, 3.0, bounds=(floor, None)
    )
    both = jax.jit(jax.value_and_grad(lambda floor: solve(floor).value.mean()))
    first, warm = (once(lambda: both(floor))[0] for _ in range(2))
    print(f"Obstacle, {m}²: {warm:.1f} s ({first:.0f} s), {peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["first"]:
        first_call(sys.argv[2])
    else:
        for name in sys.argv[1:] or ["obstacle", "jax", "torch"]:
            {"jax": in_jax, "torch": in_torch, "obstacle": obstacle}[name]()
