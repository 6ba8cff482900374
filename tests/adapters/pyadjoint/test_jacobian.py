import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyadjoint import AdjFloat, Control, ReducedFunctional

import implicit_ad as iad
from implicit_ad.adapters.pyadjoint import array, to_pyadjoint

rng = np.random.default_rng(0)


def dense(fn, *args):
    return jax.jit(jax.jacfwd(fn, tuple(range(len(args)))))(*args)


@pytest.mark.parametrize(("n", "m"), [(2, 5), (5, 2), (40, 45), (45, 35)])
def test_dense_blocks_match_jax(tape, n, m):
    weights = rng.normal(size=(m, n))
    fn = lambda a, k: (jnp.tanh(weights @ a) * k, jnp.sum(a**2) * k)
    a = rng.normal(size=n)
    blocks = to_pyadjoint(fn).jacobian(array(a), AdjFloat(2.0))
    check = lambda x, y: assert_allclose(x, y, atol=1e-12, strict=True)
    jax.tree.map(check, blocks, dense(fn, a, 2.0))
    assert not tape.get_blocks()


def test_inputs_are_the_leaves_of_argnums_in_its_order():
    fn = lambda pair, mode, c, n: (pair[0] * pair[1] ** n * c, jnp.int32(1))
    taped = to_pyadjoint(fn, argnums=(2, 0, 3), static_argnums=1)
    assert taped.jacobian((2.0, 3.0), "any", 5.0, 2) == (
        (18.0, 45.0, 60.0, None),
        (None, None, None, None),
    )


def test_an_infinite_slope_stays_in_its_own_block():
    fn = lambda x: (2 * x[0], jnp.sqrt(x[0]))
    assert to_pyadjoint(fn).jacobian(np.zeros(3))[0][0].tolist() == [2.0, 0.0, 0.0]


@pytest.mark.parametrize("pointwise", [False, True])
def test_a_function_with_one_mode_has_a_jacobian(pointwise):
    @jax.custom_vjp
    def reverse_only(x):
        return 2 * x

    reverse_only.defvjp(lambda x: (2 * x, None), lambda _, ct: (2 * ct,))
    forward_only = lambda x: jax.lax.while_loop(lambda y: y.sum() < 3, lambda y: 2 * y, x)
    x = np.ones((1, 2))
    tall = to_pyadjoint(lambda x: jnp.tile(reverse_only(x), 2), pointwise=pointwise)
    wide = to_pyadjoint(lambda x: forward_only(x).sum(1), pointwise=pointwise)
    assert tall.jacobian(x)[0][0].squeeze().tolist() == [[2, 0], [0, 2]] * 2
    assert wide.jacobian(x)[0][0].squeeze().tolist() == [2, 2]


def law(strain, heat, moduli):
    stress = jnp.tanh(strain @ moduli) * heat[:, None, None]
    return stress, jnp.sin(strain).sum((1, 2)), jnp.sum(stress**2, (0, 1))


@pytest.mark.parametrize("shared_input", [True, False])
@pytest.mark.parametrize("n_outputs", [2, 3])
def test_pointwise_blocks_are_the_diagonal_of_the_dense_ones(shared_input, n_outputs):
    args = rng.normal(size=(4, 2, 3)), rng.normal(size=4), rng.normal(size=(3, 5))
    flags, out_flags = (True, True, False), (True, True, False)[:n_outputs]
    fn = lambda *args: law(*args)[:n_outputs]
    argnums = None if shared_input else (0, 1)
    taped = to_pyadjoint(fn, argnums=argnums, pointwise=flags, out_pointwise=out_flags)
    blocks, full = taped.jacobian(*args), dense(fn, *args)
    assert [len(row) for row in blocks] == [2 + shared_input] * n_outputs
    for i, y in enumerate(fn(*args)):
        for j, block in enumerate(blocks[i]):
            expected = np.asarray(full[i][j])
            if flags[j] and out_flags[i]:
                expected = np.moveaxis(np.diagonal(expected, 0, 0, y.ndim), -1, 0)
            assert_allclose(block, expected, atol=1e-12, strict=True)


def test_few_outputs_at_each_point():
    x = rng.normal(size=(3, 4))
    squares = to_pyadjoint(lambda x: jnp.sum(x**2, 1), pointwise=True)
    assert_allclose(squares.jacobian(x)[0][0], 2 * x, strict=True)


def test_an_input_of_length_one_is_broadcast():
    product = to_pyadjoint(jax.vmap(lambda x, k: k * x**2), pointwise=True)
    x, k = array([1.0, 2.0, 3.0]), array([2.0])
    ((by_x, by_k),) = product.jacobian(x, k)
    assert (by_x.tolist(), by_k.tolist()) == ([4.0, 8.0, 12.0], [1.0, 4.0, 9.0])
    functional = ReducedFunctional(product(x, k).sum(), Control(k))
    assert functional.derivative().tolist() == [14.0]


def test_tangent_of_an_implicit_law_at_many_points():
    def stress(strain):
        fn = lambda s, e: s + (s @ s) * s - e
        return iad.root_find(fn, jnp.zeros(6), strain, solver=iad.Newton()).value

    taped = to_pyadjoint(jax.vmap(stress), pointwise=True)
    s = rng.normal(size=(20_000, 6)) / 4
    norms = np.sum(s**2, 1)[:, None]
    compliance = (1 + norms[..., None]) * np.eye(6) + 2 * s[:, :, None] * s[:, None, :]
    tangent = taped.jacobian(s + norms * s)[0][0]
    assert_allclose(tangent, np.linalg.inv(compliance), atol=1e-7)


def test_points_that_are_coupled_are_refused():
    centred = to_pyadjoint(lambda x: x - x.mean(), pointwise=True)
    with pytest.raises(ValueError, match="depends on an input at another"):
        centred.jacobian(np.arange(4.0))


@pytest.mark.parametrize(
    ("options", "lengths", "message"),
    [
        ({"pointwise": True}, (2, 3), r"lengths \[2, 3\]"),
        ({"pointwise": True}, (2, ()), "scalar"),
        ({"pointwise": (True, False)}, (2, 3), "does not start with the 2 points"),
        ({"pointwise": (True,) * 3}, (2, 2), "3 flags"),
        ({"pointwise": True, "out_pointwise": (True, True)}, (2, 2), "2 flags"),
        ({"pointwise": True, "out_pointwise": False}, (2, 2), "needs a pointwise output"),
        ({"out_pointwise": True}, (2, 2), "needs a pointwise input"),
    ],
)
def test_bad_pointwise_arguments_name_their_cause(options, lengths, message):
    args = [np.ones(length) for length in lengths]
    for method in ("__call__", "jacobian"):
        with pytest.raises(ValueError, match=message):
            getattr(to_pyadjoint(lambda x, y: y, **options), method)(*args)
