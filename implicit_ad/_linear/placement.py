"""Where a solve runs, as far as that shows while it is traced."""

import jax

from .._compile.context import portable
from .._compile.tracing import trace
from .backend import System


def on_many_devices(system: System) -> bool:
    """Whether the unknowns, or an array that `fn` reads, lie on a mesh of devices."""
    arrays = [system.y, *trace(lambda _, y: system.fn(y), None, system.y).consts]
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    return any(mesh.size > 1 for mesh in [jax.sharding.get_abstract_mesh(), *meshes])


def near_host() -> bool:
    """Whether programs run on the CPU, and may call back into Python."""
    return jax.default_backend() == "cpu" and not portable.value
