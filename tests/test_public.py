"""The public names and signatures, which later releases must keep."""

import importlib
import inspect
import pathlib
import re
import subprocess
import sys

PINNED = pathlib.Path(__file__).with_name("public_names.txt")
ADAPTERS = ["diffrax", "pyadjoint", "tensorflow", "torch"]
MODULES = ["implicit_ad", *(f"implicit_ad.adapters.{name}" for name in ADAPTERS)]


def signature(fn):
    parameters = inspect.signature(fn).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    text = str(inspect.Signature([p for p in bare if not p.name.startswith("_")]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def describe(name, thing):
    if not inspect.isclass(thing):
        return [name + signature(thing)]
    ours = lambda x: inspect.isfunction(x) and x.__module__.startswith("implicit_ad")
    shown = lambda key: not key.startswith("_") or key == "__call__"
    # A built-in solver's methods are its base class's protocol, which is pinned there.
    inherited = any(base.__name__.startswith("Abstract") for base in thing.__mro__[1:])
    methods = [] if inherited else inspect.getmembers_static(thing, ours)
    lines = [f"{name}.{key}{signature(fn)}" for key, fn in methods if shown(key)]
    return [name + signature(thing.__init__), *lines]


def public_surface():
    modules = map(importlib.import_module, MODULES)
    named = [
        (f"{m.__name__}.{key}", getattr(m, key)) for m in modules for key in m.__all__
    ]
    return [line for name, thing in named for line in describe(name, thing)]


def test_public_names_and_signatures_are_as_pinned():
    assert sorted(public_surface()) == sorted(PINNED.read_text().splitlines())


def test_importing_changes_no_setting_and_loads_no_extra():
    script = """
import sys, jax
before = dict(jax.config.values)
import implicit_ad
assert all(jax.config.values[name] == value for name, value in before.items())
extras = {"diffrax", "matplotlib", "pyadjoint", "pyamg", "tensorflow", "torch", "tqdm"}
assert not extras & sys.modules.keys(), extras & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
