"""From torchdiffeq's `method`, tolerances and `options` to our keywords."""

import functools
from collections.abc import Collection
from typing import Any

import torch

import implicit_ad as iad

from ._stepping import (
    CALLBACKS,
    FORMULAS,
    PAIRS,
    STEERING,
    Control,
    FixedStepper,
    is_cubic,
)

_STEPPERS: dict[str, type[iad.AbstractStepper]] = {
    **{name: pair.stepper for name, pair in PAIRS.items()},
    "scipy_solver": iad.Rodas5P,
    "rodas5p": iad.Rodas5P,
    "radau5": iad.Radau5,
    "kvaerno5": iad.Kvaerno5,
    "implicit_euler": iad.ImplicitEuler,
    "implicit_midpoint": iad.ImplicitMidpoint,
}
_SCIPY: dict[str, Any] = {
    "RK23": PAIRS["bosh3"].stepper,
    "RK45": iad.Dopri5,
    "DOP853": iad.Dopri8,
    **dict.fromkeys(("BDF", "LSODA"), iad.Rodas5P),
    "Radau": iad.Radau5,
}
_STEP_SIZES = {"first_step": "dt0", "max_step": "dtmax", "step_size": "dt"}
_JUMPS = ("jump_t", "step_t")
_FIXED = ("step_size", "interp", "perturb", "norm")  # a fixed step has no use for a norm


def method_name(method: Any) -> str:
    """`method`, checked, in lower case."""
    name = "tsit5" if method is None else str(method).lower()
    if name not in _STEPPERS and name not in FORMULAS:
        known = ", ".join([*_STEPPERS, *FORMULAS])
        raise ValueError(f"The method {method!r} is not supported. Choose from: {known}.")
    return name


def given(options: dict[str, Any] | None) -> dict[str, Any]:
    """`options`, without those that are switched off."""
    pairs = (options or {}).items()
    return {key: x for key, x in pairs if x is not None and x is not False}


def refuse_others(options: Collection[str], allowed: Collection[str], user: str) -> None:
    """Raise, by name, on the options that `user` cannot honour."""
    if others := [name for name in options if name not in allowed]:
        accepted = f" It takes: {', '.join(allowed)}." if allowed else ""
        names = ", ".join(map(repr, others))
        raise ValueError(f"{user} does not support the option {names}.{accepted}")


def is_steered(method: str, func: Any, options: dict[str, Any]) -> bool:
    """Whether a solve needs Python at each step."""
    callbacks = [name for name in CALLBACKS if hasattr(func, name)]
    if method in PAIRS:
        return bool(callbacks or options.keys() & set(STEERING))
    if method not in FORMULAS:
        refuse_others(callbacks, (), f"The method {method!r}")
    return bool(callbacks)


def grid_options(method: str, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, checked, for a fixed grid."""
    refuse_others(options, [*_FIXED, "grid_constructor"], f"The method {method!r}")
    return options


def control(method: Any, rtol: Any, atol: Any, options: dict[str, Any]) -> Control:
    """The settings of adaptive steps in Torch, where the default is torchdiffeq's."""
    name = "dopri5" if method is None else method_name(method)
    allowed = ["first_step", "max_step", *_JUMPS, "max_num_steps", *STEERING]
    refuse_others(options, allowed, f"The method {name!r}")
    stops = {key: _times(options[key]) for key in _JUMPS if key in options}
    return Control(name, rtol, atol, options | stops)


def keywords(
    method: str, rtol: Any, atol: Any, options: dict[str, Any]
) -> dict[str, Any]:
    """The keywords of `iad.odeint` that say the same."""
    if method in FORMULAS:
        refuse_others(options, _FIXED, f"With an event, the method {method!r}")
        if "step_size" not in options:
            raise ValueError(f"With an event, the method {method!r} needs a `step_size`.")
        flags = {"cubic": is_cubic(options), "perturb": "perturb" in options}
        solver = FixedStepper(dt=options["step_size"], method=method, **flags)
        return {"solver": solver}
    allowed = [*_STEP_SIZES, *_JUMPS, "max_num_steps"]
    stepper = _STEPPERS[method]
    if method in PAIRS and method != "tsit5":  # torchdiffeq would ignore it
        allowed.remove("step_size")
    if method == "scipy_solver" and options.get("solver") in _SCIPY:
        allowed.append("solver")
        stepper = _SCIPY[options["solver"]]
    refuse_others(options, allowed, f"The method {method!r}")
    sizes = {ours: options[name] for name, ours in _STEP_SIZES.items() if name in options}
    atol = tuple(atol) if isinstance(atol, list) else atol
    settings = {"rtol": _tightest(rtol), "atol": atol, **sizes}
    build = _remembered if all(type(x) is float for x in settings.values()) else _built
    found: dict[str, Any] = {"solver": build(stepper, **settings)}
    found |= _jumps(options)
    if "max_num_steps" in options:
        found["max_steps"] = min(int(options["max_num_steps"]), 2**30 - 1)
    return found


def _built(stepper: type[iad.AbstractStepper], **settings: Any) -> iad.AbstractStepper:
    return stepper(**settings)


# Equinox takes 0.1 ms to build a module, and a small solve takes not much more.
_remembered = functools.lru_cache(maxsize=64)(_built)


def backsolve(
    method: str, rtol: Any, atol: Any, options: dict[str, Any], inherit: bool
) -> iad.BacksolveAdjoint:
    """The adjoint for these settings. With `inherit`, it may keep the forward stepper."""
    seminorm = options.get("norm") == "seminorm"
    options = {k: v for k, v in options.items() if not (seminorm and k == "norm")}
    if inherit and not options:
        return iad.BacksolveAdjoint(seminorm=seminorm)
    if method in FORMULAS:
        raise ValueError(
            f"An adaptive solve cannot have the `adjoint_method` {method!r}."
        )
    refuse_others(options.keys() & set(_JUMPS), (), "`adjoint_options`")
    settings = keywords(method, rtol, _tightest(atol), options)
    return iad.BacksolveAdjoint(seminorm=seminorm, **settings)


def _tightest(tolerance: Any) -> Any:
    """One tolerance, which meets each of those given for the parts of a state."""
    if isinstance(tolerance, tuple | list):
        return min(float(_tightest(part)) for part in tolerance)
    return float(tolerance.min()) if isinstance(tolerance, torch.Tensor) else tolerance


def _jumps(options: dict[str, Any]) -> dict[str, torch.Tensor]:
    times = [_times(options[name]) for name in _JUMPS if name in options]
    return {"jumps": torch.cat(times)} if times else {}


def _times(times: Any) -> torch.Tensor:
    if not isinstance(times, torch.Tensor):
        times = torch.tensor(times, dtype=torch.float64)
    return times.reshape(-1)
