"""Trace-time flags for the solves inside an opaque function.

Each is part of `jax.jit`'s cache key. Set one with `with quiet(True):` and read it with
`quiet.value`. A solve reads them when it is called, since derivative rules are traced
later, when the `with` block may have ended.
"""

import jax

# A solve that would raise gives NaN instead, so that an outer solver can reject its
# trial point and a staged graph needs no host callback.
quiet = jax.make_user_context(default_value=False)

# Solves use neither LAPACK nor a host solver, so that the program is plain StableHLO.
portable = jax.make_user_context(default_value=False)

# Inside a solve on a mesh, the axes of a `shard_map` over which its unknowns are spread,
# so that a norm must sum over them. It is `None` outside one, and in a user's function.
spanned = jax.make_user_context(default_value=None)
