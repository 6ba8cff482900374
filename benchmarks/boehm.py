"""STAT5 dimerisation: a stiff model of eight states, with its 48 measurements.

The model and the data are from Boehm et al., J. Proteome Res. 13, 5685 (2014), and the
optimum and the noise levels from the Benchmark-Models-PEtab collection.
"""

import jax.numpy as jnp
import numpy as np

import implicit_ad as iad

# The log10 of the rates of Epo's decay, of export and import (each of the heterodimer and
# then of the homodimers), and of phosphorylation.
OPTIMUM = np.array(
    [-1.56891759, -4.99970489, -2.20969878, -1.78600655, 4.99011401, 4.19773549]
)
BOUNDS = -5.0, 5.0
CHI_SQUARED = 47.976506
NOISE = np.array([3.85261197844677, 6.59147818673419, 3.15271275648527])
TIMES = np.array([0, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 80, 100, 120, 160, 200, 240])
MEASURED = np.array(
    [
        [7.901072999, 4.596533343, 14.723168218],
        [66.363493968, 29.634545987, 33.762342293],
        [81.171323917, 46.04380647, 36.799851294],
        [94.730308063, 81.974733619, 49.717602286],
        [95.116483049, 80.571609295, 46.928120095],
        [91.441716554, 79.035719637, 47.836574555],
        [91.257099226, 75.672380366, 46.92872725],
        [93.672297841, 71.624719862, 40.597752935],
        [88.754232823, 69.062863276, 43.783663885],
        [85.269703218, 67.147384317, 44.457387652],
        [81.132395337, 60.899476294, 41.327159262],
        [76.135928476, 54.809257772, 41.062733215],
        [65.248059125, 43.981289978, 39.235830029],
        [42.59965871, 29.771458164, 36.619460544],
        [25.157797545, 20.089016563, 34.893714401],
        [15.430182399, 10.961845167, 32.211077161],
    ]
)
START = 207.6 * np.array([0.693, 0.307, 0, 0, 0, 0, 0, 0])
VOLUME_RATIO, SPECIFICITY = 1.4 / 0.45, 0.107


def field(t, y, rates):
    decay, export_ab, export_homo, import_ab, import_homo, phosphorylation = rates
    a, b, cytosol, nucleus = y[0], y[1], y[2:5], y[5:]
    # The dimers are in the order AB, AA, BB.
    formed = (
        1.25e-7 * jnp.exp(-decay * t) * phosphorylation * jnp.stack([a * b, a * a, b * b])
    )
    imported = jnp.stack([import_ab, import_homo, import_homo]) * cytosol
    exported = jnp.stack([export_ab, export_homo, export_homo]) * nucleus
    freed = exported / VOLUME_RATIO - formed
    monomers = freed[0] + 2 * freed[1:]
    return jnp.concatenate(
        [monomers, formed - imported, VOLUME_RATIO * imported - exported]
    )


def misfit(log_rates, _=None):
    """The residuals, in units of the noise."""
    a, b, ab, aa, bb = iad.odeint(field, START, TIMES, 10**log_rates).value.T[:5]
    active_a, active_b = ab + 2 * SPECIFICITY * aa, ab + 2 * (1 - SPECIFICITY) * bb
    all_a, all_b = active_a + SPECIFICITY * a, active_b + (1 - SPECIFICITY) * b
    shares = jnp.stack([active_a / all_a, active_b / all_b, all_a / (all_a + all_b)])
    return (100 * shares.T - MEASURED) / NOISE[None]
