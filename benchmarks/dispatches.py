"""What a GPU would launch for 1,000 stiff gradients, and where the host would wait.

python benchmarks/dispatches.py [STEPPER]

It compiles for an H100 without one, and prints the program's loops and branches. The host
waits for the card at each branch, and at each test of a loop that has no fixed length.
It needs JAX's CUDA plugin and `ptxas`.
"""

import collections
import os
import re
import sys
import time
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"

import jax
from jax.experimental.topologies import get_topology_desc
from stiff import PROBLEMS, our_loss

import implicit_ad as iad

MEMBERS, MEMORY = 1000, 84_929_347_584
H100 = f"""
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 7 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }} core_count: 132 fpus_per_core: 128
  clock_rate_ghz: 1.98 device_memory_size: {MEMORY} memory_bandwidth: 3352320000000
  l2_cache_size: 52428800 shared_memory_per_core: 233472 shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448 threads_per_warp: 32 threads_per_block_limit: 1024
  threads_per_core_limit: 2048 registers_per_core_limit: 65536
  registers_per_block_limit: 65536 block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}"""
COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.M | re.S)
INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = .*? ([a-z-]+)\((.*)", re.M)


def compiled(stepper: type):
    jax.devices()  # which loads the plugin
    (card,) = get_topology_desc("", "cuda", target_config=H100, topology="1x1x1").devices
    place = jax.sharding.SingleDeviceSharding(card)
    logs = jax.ShapeDtypeStruct((MEMBERS, 3), "float64", sharding=place)
    loss = our_loss(PROBLEMS["ROBER"], stepper, throw=False)
    total = lambda logs: jax.vmap(loss, (0, None))(logs, 1e-6).sum()
    with mock.patch("implicit_ad._compile.memory._device_bytes", lambda: 0.75 * MEMORY):
        return jax.jit(jax.value_and_grad(total)).lower(logs).compile()


def show(parts: dict[str, list], name: str, label: str, depth: int = 0) -> None:
    kinds = collections.Counter(kind for kind, _ in parts[name])
    print(f"{'  ' * depth}{label}: {kinds['fusion']} fused, {kinds['copy']} copies")
    for kind, rest in parts[name]:
        if kind == "while":
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            label = f"Each of {trips[1]} trips" if trips else "Each trip, after a wait"
            show(parts, re.findall(r"body=%([^\s,]+)", rest)[0], label, depth + 1)
        if kind == "conditional":
            for branch in re.findall(r"%([^\s,}]+)", rest.partition("computation")[2]):
                show(parts, branch, "A branch", depth + 1)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    start = time.process_time()
    program = compiled(getattr(iad, sys.argv[1] if sys.argv[1:] else "AutoSwitch"))
    print(f"Compiled in {time.process_time() - start:.0f} s of CPU time.")
    found = COMPUTATION.findall(program.as_text())
    parts = {name: INSTRUCTION.findall(body) for _, name, body in found}
    show(parts, next(name for entry, name, _ in found if entry), "Once")
    reserved = program.memory_analysis().temp_size_in_bytes / MEMBERS
    print(f"Each member reserves {reserved / 1e3:.0f} kB.")
