"""The operations that an accelerator would launch for 1,000 stiff gradients, and how
often the host would wait for it: at each branch, and at each test of an open-ended loop.

    python benchmarks/dispatches.py

The program is the exported one, which holds no kernel of ours. It runs on the CPU under
JAX's profiler. A GPU's compiler fuses differently, so the operations are an estimate.
"""

import collections
import pathlib
import re
import tempfile

import jax
import numpy as np
from stiff import PROBLEMS, our_loss
from timing import print_table

import implicit_ad as iad

MEMBERS = 1000
COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.M | re.S)
INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = .*? ([a-z-]+)\(", re.M)
LOOP = re.compile(r" while\(.*condition=%(\S+), (.*)")


def executions(run, *inputs) -> collections.Counter:
    """How often each instruction runs, by its name."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(run(*inputs))
        (file,) = pathlib.Path(folder).glob("**/*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
    lines = (line for plane in profile.planes for line in plane.lines)
    return collections.Counter(event.name for line in lines for event in line.events)


def count(stepper: type) -> dict[str, str]:
    problem = PROBLEMS["ROBER"]
    noise = np.random.default_rng(0).normal(0, 0.3, (MEMBERS, 3))
    logs, loss = (
        np.log(problem.parameters) + noise,
        our_loss(problem, stepper, throw=False),
    )
    total = lambda logs: jax.vmap(loss, (0, None))(logs, 1e-6).sum()
    exported = jax.export.export(jax.jit(jax.value_and_grad(total)))(logs)
    compiled = jax.jit(exported.call).lower(logs).compile()
    text, runs = compiled.as_text(), executions(compiled, logs)
    parts = {name: INSTRUCTION.findall(body) for name, body in COMPUTATION.findall(text)}
    kinds = collections.Counter()
    for name, kind in (instruction for part in parts.values() for instruction in part):
        kinds[kind] += runs[name]
    open_ended = [x for x, rest in LOOP.findall(text) if "known_trip_count" not in rest]
    tests = sum(max(runs[name] for name, _ in parts[x]) for x in open_ended)
    reserved = compiled.memory_analysis().temp_size_in_bytes / MEMBERS
    return {
        "Stepper": stepper.__name__,
        "Fused operations": f"{kinds['fusion']:,}",
        "Waits": f"{tests + kinds['conditional']:,}",
        "Reserved for a member": f"{reserved / 1e3:.0f} kB",
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_table([count(iad.AutoSwitch), count(iad.Rodas5P)])
