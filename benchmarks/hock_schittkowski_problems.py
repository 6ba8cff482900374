"""The constrained Hock-Schittkowski problems that the sif2jax package lists."""

import importlib
import importlib.util
import pathlib
import re
import sys
import types

PACKAGES = "cutest._constrained_minimisation", "cutest._quadratic_problems"


def problems():
    """Importing the whole package builds large problems for minutes, so its `__init__`
    files are read and not run."""
    root = pathlib.Path(importlib.util.find_spec("sif2jax").origin).parent
    for name in ("", "cutest", *PACKAGES):
        package = types.ModuleType(f"sif2jax.{name}".rstrip("."))
        package.__path__ = [str(root.joinpath(*name.split(".")))]
        sys.modules[package.__name__] = package
    for package in PACKAGES:
        listing = root.joinpath(*package.split("."), "__init__.py").read_text()
        for name in re.findall(r"^\s+(HS\w+)\(\),", listing, re.MULTILINE):
            module = importlib.import_module(f"sif2jax.{package}.{name.lower()}")
            yield getattr(module, name)()
