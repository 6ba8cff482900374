"""What every adapter shares. It knows JAX, and no solver or other framework.

Outward, a JAX function runs in a framework. `Exported.bind` turns a call on pytrees
into a `Program`: a compiled function from arrays to arrays whose `jvp`, `vjp` and
`vmap` are again programs. An adapter wraps one program as one native operation, and
writes that operation's rules as the same wrapping of the derived programs, which gives
every order. `linearize` spares the first-order backward pass a second solve.

Inward, a framework's function runs in JAX. An adapter describes its framework's
differentiation as a `Framework`, and `Imported` does the rest.

Frameworks see complex gradients in their own convention, the conjugate of JAX's, in
both directions. No adapter conjugates.
"""

from .._compile.errors import guarded
from .cache import Cache
from .flatten import Outline, Spec, flatten, is_array, spec_of
from .framework import Framework, Native
from .inward import Imported, known_values
from .nesting import in_callback
from .outward import Bound, Exported
from .passes import Linearized, Saved, linearize, run_and_save
from .program import Indices, Program
from .weights import Weights

__all__ = [
    "Bound",
    "Cache",
    "Exported",
    "Framework",
    "Imported",
    "Indices",
    "Linearized",
    "Native",
    "Outline",
    "Program",
    "Saved",
    "Spec",
    "Weights",
    "flatten",
    "guarded",
    "in_callback",
    "is_array",
    "known_values",
    "linearize",
    "run_and_save",
    "spec_of",
]
