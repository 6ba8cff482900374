"""The adapter on CUDA tensors. Without CUDA, `-m device` runs the same tests on a CPU."""

import copy
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from implicit_ad.adapters.torch import (
    fixed_point,
    from_torch,
    minimise,
    odeint,
    odeint_adjoint,
    odeint_event,
    root_find,
    steady_state,
    to_torch,
)
from implicit_ad.adapters.torch._recorder import operations
from implicit_ad.adapters.torch._recorder.kernels import plain_kernels
from tests.adapters.torch.test_operations import (
    ONLY_ON_CUDA,
    RUNS,
    assert_agree,
    make_case,
)
from tests.adapters.torch.test_operations_cases import FAMILIES

pytestmark = pytest.mark.device
CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
needs_cuda = pytest.mark.skipif(not CUDA, reason="needs CUDA")
# About half a second of the GPU's clock.
BUSY_CYCLES = 10**9
# In float64 these kernels are only as accurate as float32, so the CPU's are the judge.
INEXACT_ON_CUDA = {"hardswish", "_weight_norm_interface"}


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, device=DEVICE, requires_grad=True)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[0] * CUDA):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "int8",
        "int64",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ],
)
def test_any_view_crosses(dtype):
    data = (torch.arange(35, device=DEVICE) % 3).view(7, 5).to(getattr(torch, dtype))
    views = [data[1], data[3, 2], data[4:], data.T, data[:, 1], data[:0], data[2:3, ::2]]
    views += [data[1].expand(2, 5), data[:, 1:2].T, data.conj()]
    views += [data.view(-1)[i:] for i in (1, 2, 4, 8, 16)]
    doubled = to_torch(lambda xs: [jnp.stack([x, x]) for x in xs])(views)
    assert_close(doubled, [torch.stack([x, x]) for x in views], rtol=0, atol=0)


def test_a_product_of_views_at_an_offset_has_its_gradient():
    data = torch.randn(2 * 256**2 + 8, device=DEVICE, requires_grad=True)
    product = to_torch(lambda a, b: jnp.matmul(a, b, precision="highest"))
    for offset in (1, 4, 8):
        a, b = data[offset:][: 2 * 256**2].view(2, 256, 256)
        cotangent = data.detach()[offset:][: 256**2].view(256, 256)
        found, exact = (
            (y, *torch.autograd.grad(y, data, cotangent, retain_graph=True))
            for y in (product(a, b), a @ b)
        )
        assert_close(found, exact, rtol=1e-4, atol=1e-3)


@needs_cuda
@pytest.mark.parametrize("own_stream", [False, True])
def test_an_input_is_not_read_before_torch_has_written_it(own_stream):
    twice, x = to_torch(lambda x: 2 * x), torch.zeros(1000, device=DEVICE)
    twice(x).add_(1)
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        torch.cuda._sleep(BUSY_CYCLES)
        assert twice(x.add_(1)).eq(2).all()


@needs_cuda
@pytest.mark.parametrize("by", ["the adapter", "JAX"])
def test_a_result_is_not_overwritten_before_torch_has_read_it(by):
    add, x = to_torch(jnp.add), torch.ones(1000, device=DEVICE)
    sevens = np.full(1000, 7, np.float32)
    fill = jax.jit(lambda: jnp.full(1000, 7, jnp.float32))
    others = {"the adapter": lambda: add(x, sevens), "JAX": fill}[by]
    others(), add(x, x).clone()
    results = [add(x, x) for _ in range(8)]
    torch.cuda._sleep(BUSY_CYCLES)
    copies = [y.clone() for y in results]
    del results
    kept = [others() for _ in range(32)]
    assert all(y.eq(2).all() for y in copies) and kept


def names_in(case):
    return {operations.name_of(step.op) for step in case.extract.record.steps}


def cases_on_the_device(functions, dtype, order):
    seeds = ([zlib.crc32(dtype.encode()), i] for i in range(len(functions)))
    cases, errors = [], []
    for fn, seed in zip(functions, seeds, strict=True):
        rng = np.random.default_rng(seed)
        try:
            with plain_kernels([torch.zeros(1, device=DEVICE)]):
                case = make_case(fn, getattr(torch, dtype), order, rng, DEVICE)
            if INEXACT_ON_CUDA & names_in(case):
                rng = np.random.default_rng(seed)
                exact = make_case(fn, getattr(torch, dtype), order, rng)
                case = case._replace(outputs=exact.outputs, gradients=exact.gradients)
            jax.eval_shape(case.in_jax, case.sources, case.cotangents)
            cases.append(case)
        except Exception as error:
            # Torch lacks some kernels on CUDA, such as products of integers.
            if "not implemented for" not in str(error):
                errors.append(f"line {fn.__code__.co_firstlineno}: {error!r}")
    return cases, errors


def assert_all_agree(cases, errors):
    try:
        with jax.default_matmul_precision("highest"):
            assert_agree(cases)
    except AssertionError as error:
        errors = [*errors, str(error)]
    assert not errors, "\n".join(errors)


@pytest.mark.filterwarnings("ignore:torch.triangular_solve")
@pytest.mark.parametrize("family, dtype", RUNS)
def test_the_table_of_operations_agrees_with_the_devices_kernels(family, dtype):
    functions, orders = FAMILIES[family]
    assert_all_agree(*cases_on_the_device(functions, dtype, orders[dtype]))


@needs_cuda
def test_the_kernels_that_only_cuda_has_are_replayed():
    gru, lstm = (cell(4, 4).to(DEVICE).double() for cell in (nn.GRUCell, nn.LSTMCell))
    functions = [
        lambda signal: (gru(signal[0].T, signal[1].T), *lstm(signal[0].T, (*signal.mT,))),
        lambda x, y: F.rms_norm(x, x.shape[1:], y[0], 0.1),
        lambda x: F.rms_norm(x, x.shape[2:]),
    ]
    cases, errors = cases_on_the_device(functions, "float64", 2)
    more, others = cases_on_the_device(functions[1:], "float64", 1.5)
    assert_all_agree(cases + more, errors + others)
    assert set().union(*map(names_in, cases + more)) >= ONLY_ON_CUDA


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x.sin(), is_causal=True)


def evaluating(norm):
    norm(torch.randn(4, 8, 4, 8) + 1)
    return norm.eval()


IMAGES, SEQUENCES = (4, 8, 4, 8), (2, 8, 16)
encoder = lambda: nn.TransformerEncoderLayer(16, 2, 16, 0.2, "gelu", batch_first=True)
LAYERS = {
    "batch norm, evaluating": (lambda: evaluating(nn.BatchNorm2d(8)), IMAGES),
    "batch norm, training": (
        lambda: nn.BatchNorm2d(8, track_running_stats=False),
        IMAGES,
    ),
    "instance norm": (lambda: nn.InstanceNorm2d(8, affine=True), IMAGES),
    "attention": (lambda: nn.Sequential(nn.Linear(8, 8), Attention()), IMAGES),
    "encoder, evaluating": (lambda: encoder().eval(), SEQUENCES),
    "encoder, with dropout": (encoder, SEQUENCES),
    "dropout": (lambda: nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.3)), SEQUENCES),
    "GRU cell": (lambda: nn.GRUCell(8, 8), (4, 8)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_compiled_and_has_the_gradient_of_its_iteration(name):
    make, shape = LAYERS[name]
    layer, x = make().to(DEVICE), torch.randn(shape, device=DEVICE, requires_grad=True)
    fn = lambda z, _: layer(z).tanh() / 8 + x
    wrt, weights = [x, *layer.parameters()], torch.randn_like(x)
    both = lambda z: (z, *torch.autograd.grad(z, wrt, weights, materialize_grads=True))
    torch.manual_seed(1)
    found = both(fixed_point(fn, x.detach(), compiled=True).value)
    z = x.detach().requires_grad_()
    with plain_kernels([x]):  # for the same draw
        for _ in range(30):
            torch.manual_seed(1)
            z = fn(z, None)
        assert_close(found, both(z), rtol=1e-3, atol=1e-3)


@needs_cuda
def test_rounded_products_neither_fail_a_recording_nor_are_left_off():
    layers = [nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Linear(16, 16), nn.ReLU()]
    net = nn.Sequential(*layers).to(DEVICE)
    x = torch.randn(8, 64, 16, 16, device=DEVICE)
    torch.set_float32_matmul_precision("high")
    try:
        z = fixed_point(lambda z, _: net(z) / 4 + x, x, compiled=True).value
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.enabled
        assert torch.backends.cuda.mem_efficient_sdp_enabled()
    finally:
        torch.set_float32_matmul_precision("highest")
    image = copy.deepcopy(net).double()(z.double()) / 4 + x
    assert_close(z.double(), image, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "solve, options",
    [
        (odeint, {"compiled": True}),
        (odeint, {"compiled": False}),
        (odeint, {"compiled": True, "method": "rodas5p"}),
        (odeint, {"compiled": False, "method": "rodas5p"}),
        (odeint, {"method": "rk4", "options": {"step_size": 0.01}}),
        (odeint, {"options": {"safety": 0.8}}),
        (odeint_adjoint, {"compiled": True}),
    ],
)
@pytest.mark.parametrize("times_on", ["cpu", DEVICE])
def test_an_ode_has_its_gradient(solve, options, times_on):
    k, data = leaf(2.0), leaf([[0.0] * 3, [1.0] * 3])
    t = torch.tensor([0.0, 0.5, 1.0], device=times_on)
    y = solve(lambda t, y: -k * y, data[1], t, **options)[-1, 0]
    in_k, in_data = torch.autograd.grad(y, (k, data))
    assert y.device == k.device
    exact = [math.exp(-2), -math.exp(-2), math.exp(-2)]
    assert [y.item(), in_k.item(), in_data[1, 0].item()] == pytest.approx(exact, 1e-6)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_root_has_two_derivatives(compiled):
    p = leaf([10.0, 10.0])
    fn = lambda y, _: y**3 + y - p
    y = root_find(fn, torch.ones_like(p), compiled=compiled).value
    (first,) = torch.autograd.grad(y.sum(), p, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), p)
    assert_close(torch.stack([y, first, second])[:, 0], leaf([2, 1 / 13, -12 / 13**3]))


def test_a_guess_that_is_a_python_number_follows_the_functions_tensors():
    p = leaf([3.0, 2.0])
    y = steady_state(lambda t, y, p: p[0] - p[1] * y, 0.0, p).value
    assert_close(torch.autograd.grad(y, p)[0], leaf([0.5, -0.75]))
    y = minimise(lambda y, _: (y - p).square().sum(), 0.0).value
    assert_close(torch.autograd.grad(y, p)[0], leaf([0.5, 0.5]))


def test_an_event_has_its_derivative():
    g, start = leaf(10.0), (leaf(5.0), leaf(0.0))
    t, _ = odeint_event(lambda t, y: (y[1], -g), start, 0.0, event_fn=lambda t, y: y[0])
    assert [t.item(), torch.autograd.grad(t, g)[0].item()] == pytest.approx([1, -0.05])


def test_a_failed_solve_raises_its_message_and_leaves_the_device_usable():
    solve = lambda c: root_find(lambda y, c: y**2 + c, leaf(1.0), c).value
    with pytest.raises(RuntimeError, match="^The solver did not converge.*solver.$"):
        solve(leaf(1.0))
    assert solve(leaf(-4.0)).item() == pytest.approx(2)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_module_on_the_device_is_a_jax_function(compiled):
    layer = nn.Linear(3, 2).to(DEVICE).double().requires_grad_(False)
    jacobian = jax.jit(jax.jacrev(from_torch(layer, compiled=compiled)))(jnp.ones(3))
    np.testing.assert_allclose(jacobian, layer.weight.cpu())
