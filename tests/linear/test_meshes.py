"""Meshes whose connectivity is an argument of the jitted function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial

import implicit_ad as iad
from implicit_ad._linear.sparse import factorisations

N, EDGES = 400, 1100


def mesh(seed):
    """Some edges of a Delaunay triangulation, and their conductances."""
    random = np.random.default_rng(seed)
    triangles = scipy.spatial.Delaunay(random.uniform(size=(N, 2))).simplices
    edges = np.sort(triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2))
    return np.unique(edges, axis=0)[:EDGES], 10 ** random.uniform(-2, 2, EDGES)


def outflow(u, edges, k):
    flux = k * (u[edges[:, 0]] - u[edges[:, 1]])
    return jnp.zeros_like(u).at[edges[:, 0]].add(flux).at[edges[:, 1]].add(-flux)


def stiffness(edges, k):
    where = np.repeat(np.arange(EDGES), 2), edges.ravel()
    incidence = scipy.sparse.csr_array((np.tile([1.0, -1], EDGES), where), (EDGES, N))
    return (incidence.T @ scipy.sparse.diags_array(k) @ incidence).toarray()


SOURCE = np.cos(np.arange(N))


@jax.jit
@jax.grad
def gradient(source, edges, k):
    fn = lambda u, _: outflow(u, edges, k) + 1e-3 * u - source
    return iad.root_find(fn, jnp.zeros(N), throw=False).value @ SOURCE


def exact(edges, k):
    return np.linalg.solve(stiffness(edges, k) + 1e-3 * np.eye(N), SOURCE)


@jax.default_device("cpu")
def test_each_mesh_is_factorised_by_one_program(monkeypatch):
    calls, original = [], factorisations.Plan.factorise
    counted = lambda *args: calls.append(1) or original(*args)
    monkeypatch.setattr(factorisations.Plan, "factorise", counted)
    for seed in range(3):
        found = gradient(SOURCE, *mesh(seed))
        np.testing.assert_allclose(found, exact(*mesh(seed)), rtol=1e-7)
        assert len(calls) == seed + 1
    assert gradient._cache_size() == 1


def test_a_mesh_with_too_many_colours_falls_back():
    edges, k = mesh(0)
    edges[:300] = np.stack([np.zeros(300, int), np.arange(1, 301)], axis=1)
    np.testing.assert_allclose(gradient(SOURCE, edges, k), exact(edges, k), rtol=1e-6)


def test_a_batch_of_meshes():
    edges, k = map(np.stack, zip(mesh(3), mesh(4), strict=True))
    found = jax.vmap(gradient, (None, 0, 0))(SOURCE, edges, k)
    np.testing.assert_allclose(found, list(map(exact, edges, k)), rtol=1e-7)


def test_an_exported_program_does_not_call_the_host():
    exported = jax.export.export(gradient, platforms=("cpu", "cuda"))(SOURCE, *mesh(0))
    assert "python_cpu_callback" not in exported.mlir_module()
    np.testing.assert_allclose(
        exported.call(SOURCE, *mesh(0)), exact(*mesh(0)), rtol=1e-6
    )


@pytest.mark.parametrize("linear_solver", [None, iad.SparseLU()])
@jax.default_device("cpu")
def test_a_stiff_equation_on_a_mesh(linear_solver):
    def end(rate, edges, k):
        field = lambda t, u, _: -rate * outflow(u, edges, k)
        solver = iad.Rodas5P(linear_solver=linear_solver)
        sol = iad.odeint(field, SOURCE, [0, 1], solver=solver)
        assert sol.stats["linear_solver"] == "sparse"
        return sol.value[-1] @ SOURCE

    matrix = stiffness(*mesh(0))
    right = -SOURCE @ matrix @ scipy.linalg.expm(-2 * matrix) @ SOURCE
    np.testing.assert_allclose(jax.jit(jax.grad(end))(2.0, *mesh(0)), right, rtol=1e-6)
