"""Runs kernels under valgrind: `python -m tests.native.checked [NUMBER OF SEEDS]`.

Each is linked to a small C program, where every input, result, constant and buffer is an
allocation of exactly its size. So any access beyond one is reported, as is a result or a
branch that depends on memory that was never written. It needs `cc` and x86-64.
"""

import functools
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import implicit_ad as iad
from implicit_ad import _native as native
from implicit_ad._native import units
from implicit_ad._native.buffers import Buffer, definition
from implicit_ad._native.machine import Machine, host
from tests.native.programs import program
from tests.native.running import in_kernel, in_lanes

_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef void Function(void *, void *, long);
Function kernel __asm__("NAME");
void *own(void **known, long size, void *data) {
    if (!*known) *known = data ? memcpy(malloc(size), data, size) : malloc(size);
    return *known;
}
void implicit_ad_in_parallel(void *c, Function *fn, void *arena, long a, long b, long n) {
    for (long i = 0; i < n; i++) fn(c, arena, i);
}
int main(void) {
    long sizes[] = {SIZES}, call[4] = {0};
    void **arena = malloc(ARENA);
    int count = sizeof sizes / sizeof *sizes;
    for (int i = 0; i < count; i++) arena[i] = malloc(sizes[i]);
    for (int i = 0; i < INPUTS; i++) fread(arena[i], 1, sizes[i], stdin);
    kernel(call, arena, 0);
    for (int i = INPUTS; i < count; i++) fwrite(arena[i], 1, sizes[i], stdout);
}
"""


class _Checking(Machine):
    """Valgrind has no AVX-512, so the widest vectors are run as pairs."""

    vector_bytes = 64

    def compile(self, text):
        known = {
            line.split("@known.")[1].split(",")[0]
            for line in text.splitlines()
            if "@known." in line
        }
        heads = [f"@known.{name} = internal global ptr null" for name in known]
        return super().compile(
            "\n".join(["declare ptr @own(ptr, i64, ptr)", *heads, text])
        )


def _own_allocation(buffer):
    root = buffer
    while isinstance(root.home, Buffer):
        root = root.home
    if isinstance(root.home, int):
        return definition(buffer)
    args = f"ptr @known.{root.born}, i64 {root.nbytes}, ptr {root.home or 'null'}"
    return f"%b{buffer.born} = call ptr @own({args})"


def check(fn, inputs, folder):
    block = native.without_dead_code(native.read(jax.make_jaxpr(fn)(*inputs)))
    with mock.patch.object(units, "definition", _own_allocation):
        main = units.unit(
            _Checking(host().triple, "+avx2,+fma"), block, (1,) * len(inputs), False
        )
    objects = []
    for i, unit in enumerate(main.with_callees(set())):
        objects.append(folder / f"{i}.o")
        objects[-1].write_bytes(unit.code)
    sizes = ", ".join(str(t.nbytes) for t in (*block.inputs, *block.results))
    words = {
        "NAME": main.name,
        "SIZES": sizes,
        "ARENA": main.arena,
        "INPUTS": len(inputs),
    }
    source = functools.reduce(
        lambda text, x: text.replace(x, str(words[x])), words, _MAIN
    )
    (folder / "main.c").write_text(source)
    link = (
        "cc",
        "-w",
        "-no-pie",
        "-o",
        folder / "main",
        folder / "main.c",
        *objects,
        "-lm",
    )
    subprocess.run(link, check=True)
    command = "valgrind", "--quiet", "--error-exitcode=1", folder / "main"
    data = b"".join(np.asarray(x).tobytes() for x in inputs)
    subprocess.run(command, input=data, stdout=subprocess.DEVNULL, check=True)


def solves():
    field = lambda t, y, k: jnp.stack(
        [-k * y[0], jnp.sin(y[0]) - jnp.where(t < 0.3, 1, k) * y[1]]
    )
    smooth = lambda t, y, k: -k * y * jnp.roll(y, 1)
    ks = np.array([0.5, 1e4, np.nan, *np.linspace(1, 30, 8)])
    for rates, n in ((field, 2), (smooth, 2), (smooth, 40)):
        solve = lambda k, y0, f=rates: iad.odeint(
            f, y0, [0, 0.5, 1], k, throw=False
        ).value.sum()
        for mode in (jax.grad, jax.jacfwd):
            yield jax.vmap(mode(solve, (0, 1)), (0, None)), (ks, np.ones(n))
    for n in (3, 20):
        root = lambda p, n=n: iad.root_find(
            lambda y, p: y**3 + y + y.mean() - p, np.zeros(n), p, throw=False
        )
        yield jax.vmap(jax.grad(lambda p, root=root: root(p).value.sum())), (ks,)


def cases(seeds):
    yield from solves()
    for seed in range(seeds):
        fn, inputs = program(seed, 11)
        yield in_kernel(fn), [x[0] for x in inputs]
        yield in_lanes(fn, [True] * len(inputs), threads=True), inputs


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    with tempfile.TemporaryDirectory() as folder:
        for count, case in enumerate(cases(int(sys.argv[1]) if sys.argv[1:] else 100), 1):  # noqa: B007
            check(*case, pathlib.Path(folder))
    print(f"{count} kernels ran with no error.")
