"""Everything mutable that a function's code can get at.

The search follows closures, containers, and the globals and attributes that the code
names. Going by names keeps it out of the data sets and trainers that a model also holds.
A library's code is not read, so all the attributes of its objects are followed.
"""

import array
import collections
import contextlib
import contextvars
import dis
import functools
import itertools
import queue
import random
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._unstable import forward_pre_hooks, members_of
from . import holders
from .holders import Holder

_ATOMS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size}
_LIBRARIES = {"torch", "numpy", "scipy", "jax", "jaxlib", "equinox", "implicit_ad"}
_LIBRARIES |= sys.stdlib_module_names - {"__main__"}
# Their objects hold caches and locks, on which no result depends.
_PLUMBING = ("implicit_ad.", "jax.", "jaxlib.", "torch._", "logging.", "threading.")
# Code that has one of these names can get at attributes that it does not name.
_ANY_ATTRIBUTE = frozenset(
    [
        "getattr",
        "vars",
        "__dict__",
        "attrgetter",
        "eval",
        "exec",
        "_modules",
        "_parameters",
        "_buffers",
        "children",
        "modules",
        "parameters",
        "buffers",
        "named_children",
        "named_modules",
        "named_parameters",
        "named_buffers",
        "get_submodule",
        "get_parameter",
        "get_buffer",
        "functional_call",
    ]
)
# Code that has one of these may assign to attributes that it does not name.
_ASSIGNS_ANY = """setattr delattr __setattr__ __delattr__ vars globals __dict__ exec train
    eval to apply add_module register_buffer register_parameter _parameters _buffers
    _modules load_state_dict append extend insert pop update cached_property"""
_ASSIGNMENTS = {
    f"{x}_{y}" for x in ("STORE", "DELETE") for y in ("ATTR", "GLOBAL", "DEREF")
}
# Code draws on a default generator by way of a `random` module, or of `scipy.stats`.
_DRAWS = "random", "rvs"
_GRAD_MODE = {"is_grad_enabled", "is_inference_mode_enabled", "requires_grad"}
# Among the names in some code, the operator `is` counts as `is_`.
_IDENTITY = {"is_", "is_not"}
_CALLS_ID = "id()"
_NOT_IN_A_CALL = {"__init__", "__post_init__", "__repr__", "__str__", "__setstate__"}
_MEMOISED: Any = type(functools.cache(len))
_MODULES_OWN = frozenset(vars(nn.Module()))
_HOOKS = "_forward_hooks", "_forward_pre_hooks"


class Reach:
    """What a call of `roots`, or one that is given them, can read and change.

    Attributes:
        holders: Its Python state, with Python's and NumPy's default generators.
        tensors: Its tensors, each with its name.
        modules: Its Torch modules.
        generators: Its Torch generators.
        empty_caches: Its memoised functions that have yet to be called.
        code: The user's code objects, in the order in which they were found.
        hidden: The name of something whose state cannot be read, such as an iterator.
    """

    def __init__(self, *roots: Any) -> None:
        defaults = holders.generator(random), holders.generator(np.random)
        self.holders = [*defaults]
        self.tensors: list[tuple[str, Tensor]] = []
        self.modules: list[nn.Module] = []
        self.generators: list[torch.Generator] = []
        self.empty_caches: list[Any] = []
        self.code: list[types.CodeType] = []
        self.hidden: str | None = None
        self._names = {"forward"}
        self._assigned: set[str] = set()
        self._named: list[Holder] = []  # those whose keys are attributes or variables
        self._seen: dict[Any, Any] = {}
        self._keys: set[int] = set()  # the ids of what dictionaries and sets look up
        self._queue: list[tuple[str, Any]] = [("args", root) for root in roots]
        self._unnamed: list[dict[str, Any]] = []  # attributes, until some code names them
        self._namespaces: list[dict[str, Any]] = []  # of the user's Python modules
        while self._queue:
            while self._queue:
                name, value = self._queue.pop()
                if type(value) not in _ATOMS and self._is_new(id(value), value):
                    self._visit(name, value)
            self._follow_names()
        # These must not refer to `self`, since a cycle would keep its tensors alive.
        assigned, draws = self._assigned, not self._names.isdisjoint(_DRAWS)
        assigns_any = not self._names.isdisjoint(_ASSIGNS_ANY.split())
        for holder in self._named:
            holder.may_set = lambda name: assigns_any or name in assigned
        for holder in defaults:
            holder.may_set = lambda _: draws

    @property
    def reads_grad_mode(self) -> bool:
        """Whether the code may ask if autograd is following it."""
        return not self._names.isdisjoint(_GRAD_MODE)

    def can_recognise(self, tensor: Tensor) -> bool:
        """Whether the code may tell `tensor` from a copy of it."""
        names = self._names
        if _CALLS_ID in names or id(tensor) in self._keys:
            return True
        if not names.isdisjoint(vars(tensor)):
            return True
        if type(tensor) is not Tensor and type(tensor).__name__ in names:
            return True
        held = id(tensor) in self._seen or weakref.getweakrefcount(tensor) > 0
        return held and not names.isdisjoint(_IDENTITY)

    @contextlib.contextmanager
    def caches_emptied_by_failure(self) -> Iterator[None]:
        """After an exception, another attempt fills them, and draws what it would."""
        try:
            yield
        except Exception:
            self.clear_new_caches()
            raise

    def clear_new_caches(self) -> None:
        for function in self.empty_caches:
            function.cache_clear()

    def _is_new(self, key: Any, owner: Any) -> bool:
        new = key not in self._seen
        self._seen[key] = owner  # which keeps its id from passing to another
        return new

    def _follow_names(self) -> None:
        anything = not self._names.isdisjoint(_ANY_ATTRIBUTE)
        for waiting in self._unnamed:
            for name in [x for x in waiting if anything or x in self._names]:
                self._queue.append((name, waiting.pop(name)))
        for namespace in self._namespaces:
            self._variables(namespace, self._names & namespace.keys())

    def _visit(self, name: str, x: Any) -> None:
        if isinstance(x, Tensor):
            self.tensors.append((name, x))
            self._hold(holders.mapping(f"`{name}.{{}}`", vars(x)), by_name=True)
        elif isinstance(x, nn.Module):
            self._module(x)
        elif isinstance(x, types.FunctionType):
            self._function(x)
        elif isinstance(x, types.ModuleType):
            self._names.add(x.__name__.rpartition(".")[2])
            if _is_users(x.__name__):
                self._namespaces.append(vars(x))
        elif isinstance(x, type):
            self._class(x)
        elif isinstance(x, np.ndarray) and not x.dtype.hasobject:
            if x.flags.writeable:
                self.holders.append(holders.contents(name, x))
        elif isinstance(x, torch.Generator):
            self.generators.append(x)
        elif isinstance(x, random.SystemRandom | queue.SimpleQueue):
            self.hidden = name
        elif isinstance(x, contextvars.ContextVar):
            self.holders.append(holder := holders.context_variable(name, x))
            self._offer(holder.read(), False)
        elif isinstance(
            x, random.Random | np.random.RandomState | np.random.BitGenerator
        ):
            self.holders.append(holders.generator(x))
        elif not f"{type(x).__module__}.".startswith(_PLUMBING):
            self._contents(name, x)
            self._instance(x)

    def _contents(self, name: str, x: Any) -> None:
        """What `x` holds other than as attributes."""
        parts: Iterable[Any] = ()
        if isinstance(x, dict | set | frozenset):
            self._keys.update(map(id, x))
        if isinstance(x, dict):
            self.holders.append(holders.mapping(f"`{name}[{{}}]`", x))
            parts = x.values()
        elif isinstance(x, list | set | collections.deque):
            self.holders.append(holders.collection(name, x))
            parts = x
        elif isinstance(x, bytearray | array.array):
            self.holders.append(holders.packed(name, x))
        elif isinstance(x, _MEMOISED):
            self.empty_caches += [x] * (x.cache_info().currsize == 0)
        elif isinstance(x, tuple | frozenset):
            parts = x
        elif isinstance(x, np.ndarray):
            parts = x.flat
        elif isinstance(x, types.MethodType):
            parts = x.__self__, x.__func__
        elif isinstance(x, types.BuiltinFunctionType | types.MethodWrapperType):
            self._names.add(x.__name__)
            parts = [x.__self__]
        elif isinstance(x, functools.partial):
            parts = x.func, x.args, x.keywords
        elif isinstance(x, property):
            parts = x.fget, x.fset
        elif isinstance(x, staticmethod | classmethod):
            parts = [x.__func__]
        elif isinstance(x, np.random.Generator):
            parts = [x.bit_generator]
        elif isinstance(x, Iterator) and not _is_users_class(type(x)):
            self.hidden = name
        self._queue += [(name, part) for part in parts if type(part) not in _ATOMS]

    def _function(self, fn: types.FunctionType) -> None:
        code = fn.__code__
        for key, shared in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            if self._is_new(id(shared), shared):
                self._hold(holders.cell(key, shared))
        if not _is_users(fn.__globals__.get("__name__", "")):
            return
        self.code.append(code)
        names = _names_in(code)
        self._names |= names.attributes
        self._assigned |= names.assigned
        self._variables(fn.__globals__, names.variables)
        self._queue += [(name, sys.modules.get(name)) for name in names.imports]
        self._queue += (fn.__kwdefaults__ or {}).items()
        parameters = reversed(code.co_varnames[: code.co_argcount])
        self._queue += zip(parameters, reversed(fn.__defaults__ or ()), strict=False)
        self._hold(holders.mapping(f"`{fn.__name__}.{{}}`", vars(fn)))

    def _variables(self, namespace: dict[str, Any], keys: Iterable[str]) -> None:
        for key in keys:
            if self._is_new((id(namespace), key), namespace):
                self._hold(holders.variable(namespace, key))

    def _class(self, kind: type) -> None:
        if not _is_users_class(kind):
            return
        self._queue += [(base.__name__, base) for base in kind.__bases__]
        name = f"`{kind.__name__}.{{}}`"
        self.holders.append(holders.attributes(name, kind, lambda: dict(vars(kind))))
        self._unnamed.append({k: x for k, x in vars(kind).items() if k[:2] != "__"})
        self._queue += [
            (key, x)
            for key, x in vars(kind).items()
            if key[:2] == "__" and callable(x) and key not in _NOT_IN_A_CALL
        ]

    def _instance(self, x: Any) -> None:
        kind: type = type(x)
        self._queue.append((kind.__name__, kind))
        name, by_name = f"`{kind.__name__}.{{}}`", _has_only_users_code(kind)
        if isinstance(x, types.MethodType):  # whose attributes are its function's
            return
        entries = getattr(x, "__dict__", None)
        if isinstance(entries, dict) and self._is_new(id(entries), entries):
            self._hold(holders.mapping(name, entries), by_name)
        if slots := _slots(kind):
            read = functools.partial(_read_slots, x, slots)
            self._hold(holders.attributes(name, x, read), by_name)

    def _module(self, module: nn.Module) -> None:
        self.modules.append(module)
        kind: type = type(module)
        entries = vars(module)
        name, by_name = f"`{kind.__name__}.{{}}`", _has_only_users_code(kind)
        own = holders.mapping(name, entries)
        hooks = [x for x in forward_pre_hooks(module) if is_reparametrisation(x)]
        self._hold_named(holders.without(own, [x.name for x in hooks]) if hooks else own)
        found = {k: x for k, x in entries.items() if k not in _MODULES_OWN}
        for members in members_of(module):
            found.update(members.items())
            if isinstance(members, dict):  # TorchScript's are not
                self._hold_named(holders.mapping(name, members))
        for hook in hooks:
            found.pop(hook.name, None)
        self._queue.append((kind.__name__, kind))
        self._queue += [(key, entries[key]) for key in _HOOKS if entries.get(key)]
        self._offer(found, by_name and not hooks)

    def _hold(self, holder: Holder, by_name: bool = False) -> None:
        self._hold_named(holder)
        self._offer(holder.read(), by_name)

    def _hold_named(self, holder: Holder) -> None:
        self.holders.append(holder)
        self._named.append(holder)

    def _offer(self, found: dict[str, Any], by_name: bool) -> None:
        if by_name:
            self._unnamed.append(found)
        else:
            self._queue += found.items()


def is_reparametrisation(hook: Any) -> bool:
    """Whether it is Torch's hook that computes a weight afresh before each call."""
    return type(hook) in (WeightNorm, SpectralNorm)


class _Names(NamedTuple):
    attributes: frozenset[str]  # and any strings, which `getattr` may be given
    variables: frozenset[str]
    imports: frozenset[str]
    assigned: frozenset[str]  # attributes and variables


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    instructions = list(dis.get_instructions(code))
    variables = [x.argval for x in instructions if x.opname.endswith("_GLOBAL")]
    named = [*code.co_names, *(x for x in code.co_consts if type(x) is str)]
    for first, second in itertools.pairwise(instructions):
        if second.opname == "IS_OP" and not _is_no_tensor(first):
            named.append("is_")
        if first.opname == "LOAD_GLOBAL" and first.argval == "id":
            named += [] if _is_no_tensor(second) else [_CALLS_ID]
    own = _Names(
        frozenset(named),
        # Pytest gives each `assert` globals that no source can name, and that lead to
        # all of its own state.
        frozenset(filter(str.isidentifier, variables)),
        frozenset(x.argval for x in instructions if x.opname == "IMPORT_NAME"),
        frozenset(x.argval for x in instructions if x.opname in _ASSIGNMENTS),
    )
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return _Names(*(frozenset().union(*sets) for sets in zip(own, *inner, strict=True)))


def _is_no_tensor(load: dis.Instruction) -> bool:
    """As in `x is None` and `id(self)`, and in the methods that `dataclass` writes."""
    if load.opname == "LOAD_CONST":
        return True
    # From Python 3.13 one instruction may load both operands.
    names = load.argval if isinstance(load.argval, tuple) else [load.argval]
    return any(name in ("self", "cls", "__class__") for name in names)


def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES


def _is_users_class(kind: type) -> bool:
    """A class that `exec` made claims to be built in, and one in C++ has no code."""
    if kind.__module__ != "builtins" and not _is_users(str(kind.__module__)):
        return False
    return kind.__module__ != "builtins" or "__module__" in vars(kind)


@functools.lru_cache(maxsize=256)
def _has_only_users_code(kind: type) -> bool:
    own = [x for x in kind.__mro__ if x not in (object, nn.Module)]
    return all(_is_users_class(x) or x.__module__ in ("abc", "typing") for x in own)


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> dict[str, Any]:
    slotted = [vars(x) for x in kind.__mro__ if "__slots__" in vars(x)]
    pairs = [pair for members in slotted for pair in members.items()]
    return {k: x for k, x in pairs if isinstance(x, types.MemberDescriptorType)}


def _read_slots(owner: Any, slots: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for key, slot in slots.items():
        with contextlib.suppress(AttributeError):  # not yet assigned
            found[key] = slot.__get__(owner)
    return found
