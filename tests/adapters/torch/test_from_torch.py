import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.autograd.function import once_differentiable

import implicit_ad as iad
from implicit_ad.adapters import torch as adapter
from implicit_ad.adapters.torch import to_torch

SETTINGS = {}
pytestmark = pytest.mark.filterwarnings("ignore:The Torch function cannot be compiled")


@pytest.fixture(autouse=True, params=[None, False], ids=["default", "called back"])
def path(request):
    SETTINGS["compiled"] = request.param


def from_torch(fn, **options):
    return adapter.from_torch(fn, **options, **SETTINGS)


def coupled(xp):
    return lambda x, y: xp.sin(x) * (x * x.conj() * y).sum()


X = np.linspace(0.1, 1.2, 6).reshape(2, 3)
Y = X[::-1] + 0.5
TRANSFORMS = {
    "vmap": lambda f: jax.vmap(f)(X, Y),
    "gradient of a shared input": lambda f: jax.grad(
        lambda y: jax.vmap(f, (0, None))(X, y).prod()
    )(Y[0]),
    "batched jacobians": lambda f: jax.vmap(jax.jacfwd(f, (0, 1)))(X, Y),
    "jacfwd twice": lambda f: jax.jacfwd(jax.jacfwd(f))(X[0], Y[0]),
    "fourth order": lambda f: jax.jacrev(jax.jacfwd(jax.jacrev(jax.jacrev(f), 1)))(
        X[0], Y[0]
    ),
    "scan": lambda f: jax.grad(
        lambda x: jax.lax.scan(lambda x, y: (f(x, y), None), x, Y)[0].sum()
    )(X[0]),
    "complex": lambda f: jax.hessian(lambda x: abs(f(x + 1j * x**2, 1j * x)).sum())(X[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_agree_with_jax(name):
    found, expected = (
        jax.jit(lambda f=f: TRANSFORMS[name](f))()
        for f in (from_torch(coupled(torch)), coupled(jnp))
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), found, expected)


def test_second_derivative_beside_native_terms():
    fourth = from_torch(lambda x: x**4)
    assert jax.grad(jax.grad(lambda x: fourth(x) + x**4))(2.0) == 96


def test_gradient_of_a_reversal():
    flip = from_torch(lambda x: x.flip(0))
    assert jax.grad(lambda x: flip(x)[0])(jnp.ones(2)).tolist() == [0, 1]


def test_complex_gradient_follows_jax():
    assert_allclose(jax.grad(from_torch(lambda z: z.abs() ** 2))(3 + 4j), 6 - 8j)


def test_lazy_and_strided_results():
    views = jax.jit(from_torch(lambda z: (z.conj().imag, z.real.T, z[:1].expand(2, 3))))
    z = X + 1j * Y
    jax.tree.map(assert_allclose, views(z), (-Y, X.T, z[[0, 0]]))


def test_an_unused_output_cannot_spoil_the_gradient():
    pair = from_torch(lambda x: (2 * x, x.sqrt()))
    assert jax.grad(lambda x: pair(x)[0])(0.0) == 2
    assert jax.jacfwd(lambda x: pair(x)[0])(0.0) == 2


def test_a_function_may_change_its_input_in_place():
    triple = from_torch(lambda x: x.mul_(3).sum())
    x = jnp.ones(2)
    assert jax.jit(jax.grad(triple))(x).tolist() == [3, 3]
    assert triple(x) == 6 and x.tolist() == [1, 1]


def test_64_bit_types_survive_large_callbacks_without_x64():
    inner = from_torch(lambda x, i: (x - 1, i + 5))
    fn = to_torch(lambda x, i: inner(2 * x, i))
    x = torch.full((200_000,), (1 + 1e-10) / 2, dtype=torch.float64)
    i = torch.full((200_000,), 2**32)
    jax.config.update("jax_enable_x64", False)
    try:
        for _ in range(30):
            small, big = fn(x, i)
            assert torch.equal(small, 2 * x - 1) and (big == 4294967301).all()
    finally:
        jax.config.update("jax_enable_x64", True)


def test_results_too_wide_for_jax_are_not_narrowed_silently():
    with jax.enable_x64(False):
        assert from_torch(torch.argmax)(jnp.arange(3.0)) == 2
        with pytest.raises(OverflowError, match="jax_enable_x64"):
            from_torch(lambda x: x.long() * 2**32)(1.0)
        with pytest.warns(UserWarning, match="rounds to float32"):
            from_torch(lambda x: x.double())(1.0)


def test_pytrees_keywords_and_integer_results():
    @from_torch
    def fn(tree, power, *, mode):
        assert mode == "sort"
        return {"sorted": (tree["x"] ** power).sort()}

    run = lambda x: fn({"x": x}, 2, mode="sort")["sorted"]
    x = jnp.array([3.0, 1.0])
    assert jax.jit(run)(x)[1].tolist() == [1, 0]
    assert jax.jacrev(lambda x: run(x)[0])(x).tolist() == [[0, 2], [6, 0]]


def test_shapes_are_found_for_functions_with_a_narrow_domain():
    a = np.array([[2.0, 1.0], [1.0, 3.0]])
    for fn, expected in [
        (torch.linalg.inv, np.linalg.inv(a)),
        (torch.linalg.cholesky, np.linalg.cholesky(a)),
        (
            lambda a: torch.linalg.cholesky(a - torch.eye(2)),
            np.linalg.cholesky(a - np.eye(2)),
        ),
    ]:
        assert_allclose(jax.jit(from_torch(fn))(a), expected)


def test_result_shape_spares_the_function_a_call_on_stand_ins():
    def picky(x):
        assert x > 5
        return x

    with pytest.raises(AssertionError, match="pass result_shape"):
        jax.jit(from_torch(picky))(6.0)
    shape = jax.ShapeDtypeStruct((), np.float64)
    assert jax.jit(from_torch(picky, result_shape=shape))(6.0) == 6
    with pytest.raises(
        ValueError, match=r"float64\[3\], but result_shape says float64\[\]"
    ):
        from_torch(torch.sin, result_shape=shape)(X[0])


def test_a_function_that_branches_on_values_is_mapped_member_by_member():
    fn = from_torch(lambda x: x**2 if x > 0 else -3 * x)
    assert jax.vmap(jax.grad(fn))(jnp.array([2.0, -1.0])).tolist() == [4, -3]


class Marked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**2

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return 2 * ctx.saved_tensors[0].conj() * g


class Unmarked(Marked):
    @staticmethod
    def backward(ctx, g):
        return (2 * ctx.saved_tensors[0].conj() * g).detach()


@pytest.mark.parametrize("square", [Marked, Unmarked])
def test_a_once_differentiable_function_has_one_derivative_in_both_modes(square):
    fn = from_torch(lambda x: square.apply(x) + x)
    assert jax.jvp(fn, (3.0,), (1.0,))[1] == jax.grad(fn)(3.0) == 7
    assert_allclose(jax.jvp(fn, (3j,), (1 + 1j,))[1], (6j + 1) * (1 + 1j))
    assert_allclose(jax.jacfwd(fn)(X[0]), np.diag(2 * X[0] + 1))
    for outer in (jax.grad, jax.jacfwd):
        for inner in (jax.grad, jax.jacfwd):
            with pytest.raises(RuntimeError, match="only once differentiable"):
                outer(inner(fn))(3.0)


def test_forward_mode_through_a_kernel_with_no_double_backward():
    points = torch.tensor(Y)
    fn = from_torch(lambda x: torch.cdist(x, points))
    reference = lambda x: jnp.linalg.norm(x[:, None] - Y, axis=-1)
    assert_allclose(jax.jacfwd(fn)(X), jax.jacfwd(reference)(X))
    attend = torch.nn.functional.scaled_dot_product_attention
    fn = from_torch(lambda x: attend(*[x[None, None]] * 3)[0, 0])
    reference = lambda x: jax.nn.softmax(x @ x.T / np.sqrt(3)) @ x
    assert_allclose(jax.jacfwd(fn)(X), jax.jacfwd(reference)(X))


def test_a_function_that_calls_autograd_itself():
    def force(x):
        x = x.requires_grad_()
        return torch.autograd.grad((x**4).sum(), x, create_graph=True)[0]

    found = jax.jit(jax.vmap(jax.jacfwd(from_torch(force))))(X)
    assert_allclose(found, [np.diag(12 * x**2) for x in X])


def test_dropout_is_refused_until_it_is_switched_off():
    dropout = torch.nn.Dropout()
    with pytest.raises(RuntimeError, match="draws random numbers"):
        jax.jit(from_torch(dropout))(X)
    assert_allclose(jax.jit(from_torch(dropout.eval()))(X), X)


def test_as_the_residual_of_a_root():
    residual = from_torch(lambda y, p: y**3 + y - p)
    root = lambda p: iad.root_find(residual, 1.0, p).value
    assert_allclose(jax.jit(jax.grad(jax.grad(root)))(10.0), -12 / 2197)


def test_the_process_survives_a_callback_that_raises():
    def fn(x):
        if x > 1:
            raise KeyError("mine")
        return x

    jitted = jax.jit(from_torch(fn))
    for _ in range(2):
        with pytest.raises(Exception, match="KeyError: 'mine'"):
            jitted(2.0).block_until_ready()
        assert jitted(0.5) == 0.5


def test_threads_and_callbacks_that_call_jax_do_not_deadlock():
    inner = to_torch(lambda a: jnp.tanh(a @ a))
    outer = from_torch(lambda a: inner(a) + 1)
    fn = jax.jit(jax.grad(lambda a: outer(a @ a).sum() + outer(a.T @ a).sum()))
    step = lambda a: jnp.tanh(a @ a).sum()
    a = np.random.default_rng(0).normal(size=(200, 200)) / 20
    expected = jax.grad(lambda a: step(a @ a) + step(a.T @ a))(a)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: np.asarray(fn(a)), range(16), timeout=120):
            assert_allclose(found, expected, atol=1e-9)
