import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyadjoint import (
    AdjFloat,
    Control,
    ReducedFunctional,
    minimize,
    stop_annotating,
    taylor_test,
)

from implicit_ad.adapters.pyadjoint import array, to_pyadjoint

A = np.array([[0.3, -1.2, 0.7], [1.5, 0.4, -0.6]])
MOVED = np.array([[-0.5, 0.9, 1.1], [0.2, -1.4, 0.8]])
C = np.array([2.0, -1.0, 0.5])

# Each takes NumPy or jax.numpy, a matrix and a scalar.
EXPRESSIONS = {
    "arithmetic": lambda xp, a, k: (2 - a) * a / (3 + a**2) + (-a) ** 3 - abs(a),
    "scalar on either side": lambda xp, a, k: k * a + a / k - (k - a) + k**a,
    "scalar first in a ufunc": lambda xp, a, k: xp.maximum(k, a) + xp.logaddexp(k, a),
    "constant on either side": lambda xp, a, k: C * a + a * C + C @ a.T @ a,
    "ufuncs": lambda xp, a, k: xp.sin(a) * xp.exp(k * a),
    "reductions": lambda xp, a, k: a.sum(axis=0) * a.mean() + xp.prod(a) + a.max(),
    "indexing": lambda xp, a, k: a[0, 1] * a[:, ::-1][1] + a[[0, 0, 1], [2, 2, 0]],
    "moves": lambda xp, a, k: a.reshape(3, 2).T.ravel() * a.flatten(),
    "joins": lambda xp, a, k: xp.concatenate([a[0], xp.stack([a[1], C]).ravel()]),
    "linear algebra": lambda xp, a, k: xp.linalg.solve(a @ a.T, a.dot(C)),
    "norm": lambda xp, a, k: xp.linalg.norm(a[0], 1.5) * a,
    "a mask follows the replay": lambda xp, a, k: xp.where(a > 0, a * k, a**2),
    "a sorted order": lambda xp, a, k: a[0][xp.argsort(a[0])[::-1]] * C,
    "the place of the least": lambda xp, a, k: a[:, a[0].argmin()] * k,
    "a count": lambda xp, a, k: a * (a[0] > 0.8).sum() + (a > 0).astype(int)[::-1],
    "iteration": lambda xp, a, k: sum(x * x for x in a[0]) * a,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression_replays_and_differentiates_like_jax(name):
    loss = lambda xp, a, k: xp.sum(EXPRESSIONS[name](xp, a, k) ** 2)
    a, k = array(A), AdjFloat(0.5)
    functional = ReducedFunctional(loss(np, a, k), [Control(a), Control(k)])
    assert_allclose(functional.functional, loss(np, A, 0.5))
    assert_allclose(functional([array(MOVED), AdjFloat(0.7)]), loss(np, MOVED, 0.7))
    expected = jax.jit(jax.grad(lambda a, k: loss(jnp, a, k), (0, 1)))(MOVED, 0.7)
    for found, wanted in zip(functional.derivative(), expected, strict=True):
        assert_allclose(np.asarray(found), wanted, atol=1e-12)


def test_changes_in_place_are_taped():
    a, k = array([1.0, 2.0, 3.0]), AdjFloat(2.0)
    controls = [Control(a), Control(k)]
    b = a.copy()
    b *= a
    b[0] = k * a[2]
    b[1:] += a[:2]
    a += 1
    functional = ReducedFunctional(b @ a, controls)
    x, y, z, s = 0.5, -1.0, 2.0, 3.0
    value = functional([array([x, y, z]), AdjFloat(s)])
    assert_allclose(
        value, s * z * (x + 1) + (y * y + x) * (y + 1) + (z * z + y) * (z + 1)
    )
    by_a, by_k = functional.derivative()
    assert_allclose(np.asarray(by_a), [6.0, 4.5, 19.5])
    assert_allclose(by_k, 3.0)


def test_masked_assignment_follows_the_replay():
    a = array([1.0, -2.0])
    b = copy.deepcopy(a)
    b[b < 0] = 0.0
    functional = ReducedFunctional(b.sum(), Control(a))
    assert functional(array([-3.0, 5.0])) == 5.0
    assert functional.derivative().tolist() == [0.0, 1.0]


SELECTIONS = {
    "a mask": lambda a: a[a > 0],
    "a mask among axes": lambda a: a.reshape(1, 3)[0, a > 0],
    "nonzero": lambda a: a[np.nonzero(a > 0)],
    "take": lambda a: a.take(np.flatnonzero(a > 0)),
    "a slice": lambda a: np.sort(a)[np.sum(a <= 0) :],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_follows_the_replay_or_raises_if_its_size_changes(name):
    a = array([1.0, -2.0, 3.0])
    functional = ReducedFunctional(SELECTIONS[name](a) @ C[:2], Control(a))
    assert functional(array([-1.0, 4.0, 5.0])) == 3.0
    assert functional.derivative().tolist() == [0.0, 2.0, -1.0]
    with pytest.raises(ValueError, match="another number of entries"):
        functional(array([1.0, 4.0, 5.0]))


def test_assignment_through_a_mask_among_axes_follows_the_replay():
    a = array(A)
    b = a.copy()
    b[1, a[0] < 0.5] = 0.0
    functional = ReducedFunctional(b.sum(), Control(a))
    assert_allclose(functional(array(MOVED)), MOVED.sum() - MOVED[1, 0])


def test_an_integer_from_a_function_follows_the_replay():
    a = array([1.0, 2.0])
    functional = ReducedFunctional(a[to_pyadjoint(jnp.argmax)(a)], Control(a))
    assert functional(array([5.0, 2.0])) == 5.0


def test_untaped_change_starts_a_new_variable():
    a, k = array([1.0, 2.0]), AdjFloat(3.0)
    first = (k * a).sum()
    with stop_annotating():
        a[:] = [10.0, 20.0]
    functional = ReducedFunctional(first + (k * a).sum(), Control(k))
    assert functional.derivative() == 33.0


def test_array_of_adjfloats_stays_on_the_tape():
    k = AdjFloat(3.0)
    loss = np.sum(array([k, k * k, 1]) * [1.0, 2.0, 3.0])
    assert ReducedFunctional(loss, Control(k)).derivative() == 13.0


def test_lists_serve_as_operands_and_as_shapes():
    a = array([1.0, 2.0])
    loss = np.dot(np.concatenate([a, [5.0, 6.0]]), [1, 2, 3, 4])
    assert loss == 44.0
    assert ReducedFunctional(loss, Control(a)).derivative().tolist() == [1.0, 2.0]
    assert np.reshape(a, [2, 1]).shape == (2, 1)


def test_constructor_copies_and_makes_floats():
    source = np.array([1.0, 2.0])
    a = array(source)
    source[0] = 5.0
    assert a.tolist() == [1.0, 2.0]
    assert array([1, 2]).dtype == np.float64
    assert (2.0 * array(source, np.float32)).dtype == np.float32
    with pytest.raises(TypeError, match="real numbers"):
        array([1j])


def test_a_result_never_shares_memory_with_its_operand():
    a = array(A)
    with stop_annotating():
        results = [a[0], a.T, np.ravel(a), a + 0]
    assert not any(np.shares_memory(y, a) for y in [*results, a[0], a.T])
    assert all(isinstance(y, array) for y in results)


def test_printing_and_pickling_record_nothing(tape):
    a = array(A)
    assert str(a) == str(A)
    assert repr(a) == repr(A)
    assert pickle.loads(pickle.dumps(a)).tolist() == A.tolist()
    assert not tape.get_blocks()


def test_numpy_testing_accepts_it():
    assert_allclose(array(A), A)
    assert array(A) == pytest.approx(A)
    with pytest.raises(AssertionError):
        assert_allclose(array(A), MOVED)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda a: np.add.at(a, [0], 1.0),
        lambda a: np.copyto(a, C),
        lambda a: np.add(C, a, out=C.copy()),
        lambda a: np.lib.stride_tricks.sliding_window_view(a, 2),
    ],
)
def test_what_cannot_be_taped_is_refused(misuse):
    with pytest.raises(TypeError, match="taped"):
        misuse(array(C))


def test_index_out_of_range_raises():
    with pytest.raises(IndexError):
        array(C)[3]


def test_taylor_test_shows_second_order():
    a = array(C)
    functional = ReducedFunctional(np.sum(a**3), Control(a))
    assert taylor_test(functional, a, array([1.0, 0.3, 0.2])) == pytest.approx(
        2, abs=0.02
    )


def test_hessian_of_a_power_at_zero_and_below():
    a = array([0.0, -2.0])
    functional = ReducedFunctional(np.sum(a**2 + a**3), Control(a))
    functional.derivative()
    assert functional.hessian(array([1.0, 1.0])).tolist() == [2.0, -10.0]


def test_an_array_can_be_the_functional():
    a = array(C)
    functional = ReducedFunctional(a * a, Control(a), scale=2.0)
    for _ in range(2):
        assert functional(array([1.0, 2.0, 3.0])).tolist() == [2.0, 8.0, 18.0]
    assert functional.derivative(array([1.0, 0.0, 1.0])).tolist() == [4.0, 0.0, 12.0]
    assert functional.tlm(array([1.0, 1.0, 0.0])).tolist() == [2.0, 4.0, 0.0]


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG"])
def test_minimize_finds_a_matrix_and_a_scalar(method):
    a, k = array(np.zeros((2, 3))), AdjFloat(0.0)
    loss = np.sum((a - k * array(A)) ** 2) + (k - 2) ** 2
    functional = ReducedFunctional(loss, [Control(a), Control(k)])
    best, scale = minimize(functional, method, tol=1e-12)
    assert isinstance(best, array)
    assert_allclose(np.asarray(best), 2 * A, atol=1e-5)
    assert_allclose(scale, 2.0, atol=1e-5)
    assert not np.asarray(a).any()


def test_minimize_takes_bounds():
    a = array(np.zeros(3))
    functional = ReducedFunctional(np.sum((a - C) ** 2), Control(a))
    assert_allclose(np.asarray(minimize(functional, bounds=(0.0, 1.0))), [1.0, 0.0, 0.5])
