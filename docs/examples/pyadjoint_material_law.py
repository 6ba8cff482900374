"""Calibrate an implicit material law with pyadjoint's `minimize`.

A Ramberg-Osgood law gives strain from stress, e = s/E + 0.002 (s/s_y)^n. A simulation
needs stress from strain, which is a root solve at every point. Here E, s_y and n are
fitted to a synthetic tension test, and then give the tangent stiffness at each point.
"""

import jax
import numpy as np
from pyadjoint import (
    Control,
    ReducedFunctional,
    continue_annotation,
    minimize,
    set_working_tape,
)

import implicit_ad as iad
from implicit_ad.adapters.pyadjoint import array, to_pyadjoint

jax.config.update("jax_enable_x64", True)

TRUE = np.array([200e3, 350.0, 6.0])  # E and s_y in MPa, and n


def strain_of(stress, parameters):
    modulus, yield_stress, exponent = parameters
    return stress / modulus + 0.002 * (stress / yield_stress) ** exponent


@to_pyadjoint(pointwise=(True, False), name="Ramberg-Osgood")
def stress_of(strains, parameters):
    def at_point(strain):
        residual = lambda stress, parameters: strain_of(stress, parameters) - strain
        elastic = parameters[0] * strain  # too large, so Newton descends to the root
        return iad.root_find(residual, elastic, parameters).value

    return jax.vmap(at_point)(strains)


def main():
    stresses = np.linspace(20.0, 450.0, 40)
    strains = strain_of(stresses, TRUE)
    measured = stresses + np.random.default_rng(0).normal(0, 1.0, stresses.shape)

    set_working_tape()
    continue_annotation()
    logs = array(np.log([150e3, 300.0, 4.0]))
    misfit = np.mean((stress_of(strains, np.exp(logs)) - measured) ** 2)
    functional = ReducedFunctional(misfit, Control(logs))
    bounds = [[array(np.log([50e3, 100.0, 2.0]))], [array(np.log([400e3, 800.0, 12.0]))]]
    best = minimize(functional, bounds=bounds)

    fitted = np.exp(np.asarray(best))
    print(f"misfit: {misfit:.1f} before, {functional(best):.2f} after")
    print("E = {:.0f} MPa, s_y = {:.1f} MPa, n = {:.2f}".format(*fitted))
    tangent = stress_of.jacobian(strains, fitted)[0][0]
    print(f"tangent stiffness falls from {tangent[0]:.0f} to {tangent[-1]:.0f} MPa")
    np.testing.assert_allclose(fitted, TRUE, rtol=0.03)


if __name__ == "__main__":
    main()
