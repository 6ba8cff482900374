import collections
import concurrent.futures
import contextlib
import weakref
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from implicit_ad.adapters.torch import _tensors, to_torch

LARGE = 2**16  # elements; enough to cross by DLPack


def leaf(value, dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, requires_grad=True)


def native(x, y):
    return torch.sin(x) * (x * x * y).sum()


bridged = to_torch(lambda x, y: jnp.sin(x) * (x * x * y).sum())
X = torch.linspace(0.1, 1.2, 6, dtype=torch.float64).view(2, 3)
Y = X.flip(1) + 0.5


def total(f):
    return lambda x, y: f(x, y).square().sum()


def nested_autograd(f):
    x = X[0].clone().requires_grad_()
    result = f(x, Y[0])
    for _ in range(4):
        (result,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    return result


def forward_over_backward(f):
    x = X[0].clone().requires_grad_()
    with forward_ad.dual_level():
        y = f(forward_ad.make_dual(x, X[1]), Y[0])
        (gradient,) = torch.autograd.grad(y.sum(), x)
        return forward_ad.unpack_dual(y).tangent, forward_ad.unpack_dual(gradient).tangent


def vectorised_jacobian_twice(f):
    jacobian = torch.autograd.functional.jacobian
    inner = lambda x: jacobian(lambda x: f(x, Y[0]), x, create_graph=True, vectorize=True)
    return jacobian(inner, X[0], vectorize=True)


def backward_through_transform(f):
    y = Y[0].clone().requires_grad_()
    vmap(grad(total(f)), (0, None))(X, y).square().sum().backward()
    return y.grad


TRANSFORMS = {
    "grad": lambda f: grad(total(f), (0, 1))(X[0], Y[0]),
    "vjp": lambda f: vjp(f, X[0], Y[0])[1](X[1]),
    "jvp": lambda f: jvp(f, (X[0], Y[0]), (X[1], Y[1])),
    "vmap": lambda f: vmap(f, (1, None), 1)(X, Y[:, 0]),
    "vmap of grad": lambda f: vmap(grad(total(f)))(X, Y),
    "grad of vmap": lambda f: grad(total(vmap(f, (0, None))), 1)(X, Y[0]),
    "hessian": lambda f: hessian(total(f), (0, 1))(X[0], Y[0]),
    "jacfwd twice": lambda f: jacfwd(jacfwd(f))(X[0], Y[0]),
    "jacrev twice": lambda f: jacrev(jacrev(f), 1)(X[0], Y[0]),
    "jacrev of jacfwd": lambda f: jacrev(jacfwd(f, 1))(X[0], Y[0]),
    "linearize": lambda f: linearize(f, X[0], Y[0])[1](X[1], Y[1]),
    "nested autograd": nested_autograd,
    "forward over backward": forward_over_backward,
    "vectorised jacobian twice": vectorised_jacobian_twice,
    "backward through a transform": backward_through_transform,
}


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_agree_with_native_torch(name):
    assert_close(TRANSFORMS[name](bridged), TRANSFORMS[name](native))


def test_second_derivative_beside_native_terms():
    x = leaf(2.0)
    y = to_torch(lambda x: x**4)(x) + x**4
    (first,) = torch.autograd.grad(y, x, create_graph=True)
    assert torch.autograd.grad(first, x)[0] == 96


def test_gradient_of_a_reversal():
    x = leaf([1.0, 2.0])
    to_torch(jnp.flip)(x)[0].backward()
    assert x.grad.tolist() == [0, 1]


def test_complex_gradient_follows_torch():
    z = leaf(3 + 4j, torch.complex128)
    to_torch(lambda z: jnp.abs(z) ** 2)(z).backward()
    assert_close(z.grad, torch.tensor(6 + 8j, dtype=torch.complex128))


@pytest.mark.parametrize("n", [1, LARGE])
def test_64_bit_types_survive_without_x64(n):
    x = torch.full((n,), 1 + 1e-10, dtype=torch.float64, requires_grad=True)
    with jax.enable_x64(False):
        small = to_torch(lambda x: x * x - 1)(x)
        small.sum().backward()
        big = to_torch(lambda i: i + 5)(torch.full((n,), 2**32))
    assert torch.equal(x.grad, 2 * x)
    assert_close(small, x * x - 1, rtol=1e-5, atol=0)
    assert big[0] == 4294967301


@pytest.mark.parametrize("n", [1, LARGE])
def test_an_output_may_be_changed_in_place(n):
    x = torch.zeros(n, requires_grad=True)
    y, twin, same = to_torch(lambda x: (jnp.exp(x),) * 2 + (x,))(x)
    y.mul_(3)
    same.add_(1)
    y.sum().backward()
    assert (x.grad == 3).all() and (twin == 1).all() and (x == 0).all()


def test_an_input_changed_before_backward_is_torchs_usual_error():
    x = leaf([1.0]) * 1
    y = to_torch(lambda x: x**2)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("n", [4, LARGE])
def test_lazy_and_strided_views(n):
    double = to_torch(lambda v: 2 * v)
    z = torch.full((n,), 3 + 4j, dtype=torch.complex128)
    x = torch.arange(2 * n, dtype=torch.float64)
    views = z.conj().imag, z.conj(), x[::2], x[1:], x.view(2, n).T, x[:1].expand(n)
    for view in views:
        assert torch.equal(double(view), 2 * view)


def test_an_unused_output_cannot_spoil_the_gradient():
    pair = to_torch(lambda x: (2 * x, jnp.sqrt(x)))
    x = leaf(0.0)
    assert torch.autograd.grad(pair(x)[0], x)[0] == 2
    assert grad(lambda x: pair(x)[0])(x) == 2
    assert grad(grad(lambda x: pair(x)[0] ** 2))(x) == 8


def test_only_inputs_that_need_a_gradient_are_differentiated():
    def fn(x, y):
        return x * jax.pure_callback(np.sin, y, y)

    x, y = leaf(2.0), leaf(1.0)
    to_torch(fn)(x, y.detach()).backward()
    assert_close(x.grad, torch.sin(y))
    value = to_torch(fn)(x, y)
    assert_close(value, x * torch.sin(y))
    with pytest.raises(ValueError, match="callbacks do not support JVP"):
        value.backward()


def test_pytrees_keywords_and_arguments_that_are_not_arrays():
    Pair = collections.namedtuple("Pair", "first second")

    @to_torch
    def fn(tree, index, repeat, *, mask, mode, offset, key):
        y = sum(tree["x"][index] for _ in range(repeat)) + offset
        y = jnp.where(mask, y, 0) * (2 if mode == "double" else 1)
        return {"pair": Pair(y, mask.sum()), "mode": mode, "u": jax.random.uniform(key)}

    x, key = leaf([1.0, 2.0]), jax.random.key(3)
    result = fn(
        {"x": x, "nothing": None},
        torch.tensor([1, 0]),
        3,
        mask=torch.tensor([True, False]),
        mode="double",
        offset=np.ones(2),
        key=key,
    )
    assert result["pair"].first.tolist() == [14, 0]
    assert result["pair"].second == 1 and result["mode"] == "double"
    assert result["u"].item() == jax.random.uniform(key)
    result["pair"].first.sum().backward()
    assert x.grad.tolist() == [0, 6]


class Box(eqx.Module):
    value: jax.Array
    count: jax.Array
    note: str = eqx.field(static=True)


def test_vmap_returns_classes_that_only_jax_knows():
    box = vmap(to_torch(lambda x: Box(2 * x, jnp.argmax(x), "kept")))(X)
    assert_close(box.value, 2 * X)
    assert box.count.tolist() == [2, 2] and box.note == "kept"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.uint8])
@pytest.mark.parametrize("shape", [(), (0, 2), (2 * LARGE,)])
def test_dtypes_and_shapes_come_back(dtype, shape):
    x = torch.full(shape, 3, dtype=dtype)
    assert_close(to_torch(lambda x: x + x)(x), x + x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_a_graph(mode):
    with mode():
        y = bridged(X.clone().requires_grad_(), Y)
    assert not y.requires_grad
    assert_close(y, native(X, Y))


def test_autocast_runs_the_function_in_float32():
    solve = to_torch(jnp.linalg.solve)
    a = leaf([[2.0, 0.0], [0.0, 4.0]], torch.float32)
    with torch.autocast("cpu"):
        x = solve(a @ torch.eye(2), torch.ones(2))
    x.sum().backward()
    assert_close(x, torch.tensor([0.5, 0.25]))
    assert a.grad[0, 0] == -0.25


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("n", [3, LARGE])
def test_activation_checkpointing(reentrant, n):
    x = torch.linspace(0, 1, n, dtype=torch.float64, requires_grad=True)
    checkpoint(bridged, x, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, torch.autograd.grad(native(x, x).sum(), x)[0])


def test_large_residuals_are_torchs_to_manage_and_go_after_backward():
    x, saved = torch.ones(LARGE, requires_grad=True), []

    def pack(tensor):
        copy = tensor.detach().clone()
        saved.append(weakref.ref(copy))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        loss = to_torch(jnp.sin)(x).sum()
    assert len(saved) == 2
    loss.backward()
    assert_close(x.grad, torch.cos(x))
    assert all(ref() is None for ref in saved)


def test_a_retained_graph_serves_twice_and_a_freed_one_says_so():
    x = leaf(1.0)
    y = to_torch(jnp.exp)(x)
    y.backward(retain_graph=True)
    y.backward()
    assert_close(x.grad, 2 * torch.exp(x))
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def exchange_without_a_copy(device):
    """On CUDA, only the way in shares memory."""
    tensor = torch.arange(LARGE, dtype=torch.float64, device=device)
    array = _tensors.to_jax(tensor, True)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr()
    result = (array + 1).block_until_ready()
    back = _tensors.from_jax(result, tensor.device)
    assert (back.data_ptr() == result.unsafe_buffer_pointer()) == back.is_cpu
    assert_close(back, tensor + 1)


def test_large_arrays_cross_without_a_copy():
    exchange_without_a_copy("cpu")


def test_a_pinned_tensor_crosses_as_host_memory(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: True)
    x = torch.ones(LARGE)
    assert_close(to_torch(lambda x: 2 * x)(x), 2 * x)


def test_a_tensor_is_exported_with_its_own_card_current(monkeypatch):
    current = []

    @contextlib.contextmanager
    def select(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(_tensors, "jax_device", lambda _: mock.Mock(platform="gpu"))
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda _: list(current))
    tensor = mock.MagicMock(is_cpu=False, device=torch.device("cuda:1"))
    assert _tensors.to_jax(tensor, True) == [tensor.device] and not current


@pytest.mark.device
@pytest.mark.parametrize("offset", [0, 1, 4, 5])
def test_a_view_on_a_card_reaches_jax_at_an_aligned_address(offset, monkeypatch):
    class OnCard(torch.Tensor):
        is_cpu, device = False, torch.device("cuda:0")

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(_tensors, "jax_device", lambda _: mock.Mock(platform="gpu"))
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda tensor: tensor)
    view = torch.arange(9.0)[offset:]
    given = _tensors.to_jax(view.as_subclass(OnCard), False)
    assert given.data_ptr() % 16 == 0 and given.tolist() == view.tolist()
    assert (given.data_ptr() == view.data_ptr()) == (offset % 4 == 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_device_arrays_cross_without_a_copy_and_results_stay_on_the_device():
    exchange_without_a_copy("cuda")
    x = X.cuda().requires_grad_()
    y = bridged(x, Y.numpy())
    assert_close(y, native(x, Y.cuda()))
    assert_close(
        torch.autograd.grad(y.sum(), x)[0], grad(lambda x: native(x, Y).sum())(X).cuda()
    )
    assert bridged(X, Y).is_cpu


def test_a_device_without_a_backend_falls_back_to_the_host_and_warns_once():
    device = torch.device("mps", 7)
    with pytest.warns(UserWarning, match="no backend for mps:7") as caught:
        found = [_tensors.jax_device(device) for _ in range(2)]
    assert len(caught) == 1 and found[1].platform == "cpu"


def test_meta_tensors_give_shapes():
    y = bridged(X.to("meta"), torch.tensor(1.0))
    assert y.is_meta and y.shape == X.shape


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (X.to(torch.float8_e5m2), "dtype torch.float8_e5m2"),
        (X.to_sparse(), "sparse"),
        (torch.nested.nested_tensor([X, X], layout=torch.jagged), "nested"),
        (X.to("meta"), "mixed devices: cpu and meta"),
    ],
)
def test_tensors_that_cannot_cross_are_named(bad, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bridged(bad, Y)


def test_two_threads_get_their_own_results_and_errors():
    @to_torch
    def checked(x):
        return eqx.error_if(x, x < 0, "negative") ** 2

    def work(value):
        x = leaf(float(value))
        try:
            checked(x).backward()
        except RuntimeError as error:
            return str(error)
        return x.grad.item()

    values = [(-1) ** i * i for i in range(100)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        found = list(pool.map(work, values, timeout=60))
    assert found == ["negative" if v < 0 else 2 * v for v in values]


def test_a_loops_integer_compiles_twice_and_never_overflows(compilations):
    x, scaled = torch.ones(()), to_torch(lambda x, i: x * (2 * i + 1))
    assert [scaled(x, i).item() for i in range(100)] == list(range(1, 200, 2))
    assert len(compilations) == 2
    with jax.enable_x64(False):
        for fn in (lambda i: 10**i, lambda i: 2**-i, lambda i: 10**8 * i):
            bridged = to_torch(lambda x, i, fn=fn: x * (1.0 * fn(i)))
            found = [bridged(x, i).item() for i in (1, 2, 30)]
            assert found == pytest.approx([fn(1), fn(2), fn(30)], rel=1e-6, abs=0)
    assert [len(to_torch(jnp.zeros)(n)) for n in (1, 2)] == [1, 2]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_to_spawn():
    double = to_torch(lambda x: 2 * x[0])
    assert double([torch.ones(())]) == 2
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    with pytest.raises(RuntimeError, match="spawn"):
        list(torch.utils.data.DataLoader([torch.ones(())], collate_fn=double, **options))


@pytest.mark.parametrize("base", [object, torch.nn.Module])
def test_a_change_to_an_object_that_is_an_argument_is_seen(base):
    class Settings(base):
        scale = 1.0

    outer, inner = Settings(), Settings()
    outer.inner, outer.all = inner, [outer]
    scaled = to_torch(lambda x, settings: x * settings.scale * settings.inner.scale)
    for outer.scale, inner.scale in [(1.0, 1.0), (2.0, 1.0), (2.0, 3.0), (1.0, 1.0)]:
        x = torch.ones((), requires_grad=True)
        y = scaled(x, outer)
        assert y == torch.autograd.grad(y, x)[0] == outer.scale * inner.scale
