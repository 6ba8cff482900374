"""Importing what only an extra installs."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is not None and error.name.split(".")[0] != module.split(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"This feature needs {module}, which the `{extra}` extra installs: "
            f'implicit_ad[{extra}], or `pip install ".[{extra}]"` in a clone.',
            name=module,
        ) from None
