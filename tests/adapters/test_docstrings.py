"""The example in each adapter's docstrings runs."""

import inspect
import re
import textwrap

import diffrax
import equinox as eqx
import jax
import numpy as np
import pyadjoint
import pytest
import tensorflow as tf
import torch

import implicit_ad as iad
from implicit_ad.adapters import diffrax as for_diffrax
from implicit_ad.adapters import pyadjoint as for_pyadjoint
from implicit_ad.adapters import tensorflow as for_tensorflow
from implicit_ad.adapters import torch as for_torch

BLOCK = re.compile(r"^Example:\n    ```python\n(.*?)^    ```", re.DOTALL | re.MULTILINE)
PUBLIC = {
    name: getattr(adapter, name)
    for adapter in (for_diffrax, for_pyadjoint, for_tensorflow, for_torch)
    for name in adapter.__all__
}
DOCS = {name: inspect.getdoc(thing) for name, thing in PUBLIC.items()}
MODULES = dict(diffrax=diffrax, eqx=eqx, iad=iad, jax=jax, np=np, tf=tf, torch=torch)


@pytest.mark.parametrize("name", [name for name in DOCS if "Example:" in DOCS[name]])
def test_the_example_runs(name):
    (code,) = BLOCK.findall(DOCS[name])
    with pyadjoint.set_working_tape():
        pyadjoint.continue_annotation()
        try:
            exec(textwrap.dedent(code), vars(pyadjoint) | MODULES | PUBLIC)
        finally:
            pyadjoint.pause_annotation()
