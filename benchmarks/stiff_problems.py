"""Stiff problems with published solutions.

From Mazzia & Magherini, Test Set for Initial Value Problem Solvers, University of Bari.
Each right-hand side returns a list, so that any array library can stack it.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class StiffProblem:
    rhs: Callable
    parameters: np.ndarray
    y0: np.ndarray
    end: float
    reference: np.ndarray
    mass: np.ndarray | None = None

    def field(self, t, y, parameters):
        return jnp.stack(self.rhs(y, parameters))


def _rober(y, p):
    k1, k2, k3 = (p[i] for i in range(3))
    return [
        -k1 * y[0] + k3 * y[1] * y[2],
        k1 * y[0] - k2 * y[1] ** 2 - k3 * y[1] * y[2],
        k2 * y[1] ** 2,
    ]


def _hires(y, p):
    k1, k2, k3, k4, k5, k6, kp, km, ks, oks = (p[i] for i in range(10))
    return [
        -k1 * y[0] + k2 * y[1] + k6 * y[2] + oks,
        k1 * y[0] - (k2 + k3) * y[1],
        -(k1 + k6) * y[2] + k2 * y[3] + k5 * y[4],
        k3 * y[1] + k1 * y[2] - (k2 + k4) * y[3],
        -(k1 + k5) * y[4] + k2 * (y[5] + y[6]),
        -kp * y[5] * y[7] + k4 * y[3] + k1 * y[4] - k2 * y[5] + km * y[6],
        kp * y[5] * y[7] - (k2 + km + ks) * y[6],
        -kp * y[5] * y[7] + (k2 + km + ks) * y[6],
    ]


def _vdpol(y, p):
    (eps,) = (p[i] for i in range(1))
    return [
        y[1],
        ((1 - y[0] ** 2) * y[1] - y[0]) / eps,
    ]


def _pollu(y, p):
    r1 = p[0] * y[0]
    r2 = p[1] * y[1] * y[3]
    r3 = p[2] * y[4] * y[1]
    r4 = p[3] * y[6]
    r5 = p[4] * y[6]
    r6 = p[5] * y[6] * y[5]
    r7 = p[6] * y[8]
    r8 = p[7] * y[8] * y[5]
    r9 = p[8] * y[10] * y[1]
    r10 = p[9] * y[10] * y[0]
    r11 = p[10] * y[12]
    r12 = p[11] * y[9] * y[1]
    r13 = p[12] * y[13]
    r14 = p[13] * y[0] * y[5]
    r15 = p[14] * y[2]
    r16 = p[15] * y[3]
    r17 = p[16] * y[3]
    r18 = p[17] * y[15]
    r19 = p[18] * y[15]
    r20 = p[19] * y[16] * y[5]
    r21 = p[20] * y[18]
    r22 = p[21] * y[18]
    r23 = p[22] * y[0] * y[3]
    r24 = p[23] * y[18] * y[0]
    r25 = p[24] * y[19]
    return [
        -r1 + r2 + r3 + r9 - r10 + r11 + r12 - r14 + r22 - r23 - r24 + r25,
        r1 - r2 - r3 - r9 - r12 + r21,
        r1 - r15 + r17 + r19 + r22,
        -r2 + r15 - r16 - r17 - r23,
        -r3 + 2 * r4 + r6 + r7 + r13 + r20,
        r3 - r6 - r8 - r14 + 2 * r18 - r20,
        -r4 - r5 - r6 + r13,
        r4 + r5 + r6 + r7,
        -r7 - r8,
        r7 + r9 - r12,
        r8 - r9 - r10 + r11,
        r9,
        r10 - r11,
        r12 - r13,
        r14,
        r16 - r18 - r19,
        -r20,
        r20,
        -r21 - r22 + r23 - r24 + r25,
        r24 - r25,
    ]


def _chemakzo(y, p):
    k1, k2, k3, k4, K, klA, Ks, pCO2, H = (p[i] for i in range(9))
    r1 = k1 * y[0] ** 4 * y[1] ** 0.5
    r2 = k2 * y[2] * y[3]
    r3 = k2 / K * y[0] * y[4]
    r4 = k3 * y[0] * y[3] ** 2
    r5 = k4 * y[5] ** 2 * y[1] ** 0.5
    Fin = klA * (pCO2 / H - y[1])
    return [
        -2 * r1 + r2 - r3 - r4,
        -r1 / 2 - r4 - r5 / 2 + Fin,
        r1 - r2 + r3,
        -r2 + r3 - 2 * r4,
        r2 - r3 + r5,
        Ks * y[0] * y[3] - y[5],
    ]


# fmt: off
ROBER = StiffProblem(
    _rober,
    parameters=np.array([0.04, 30000000.0, 10000.0]),
    y0=np.array([1.0, 0.0, 0.0]),
    end=1e+11,
    reference=np.array([
        2.083340149701255e-08, 8.333360770334713e-14, 0.999999979166505
    ]),
)
HIRES = StiffProblem(
    _hires,
    parameters=np.array([
        1.71, 0.43, 8.32, 0.69, 0.035, 8.32, 280.0, 0.69, 0.69, 0.0007
    ]),
    y0=np.array([1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0057]),
    end=321.8122,
    reference=np.array([
        0.0007371312573325668, 0.0001442485726316185, 5.888729740967575e-05,
        0.001175651343283149, 0.002386356198831331, 0.006238968252742796,
        0.002849998395185769, 0.002850001604814231
    ]),
)
VDPOL = StiffProblem(
    _vdpol,
    parameters=np.array([1e-06]),
    y0=np.array([2.0, 0.0]),
    end=2,
    reference=np.array([1.706167732170483, -0.8928097010247975]),
)
POLLU = StiffProblem(
    _pollu,
    parameters=np.array([
        0.35, 26.6, 12300.0, 0.00086, 0.00082, 15000.0, 0.00013, 24000.0, 16500.0,
        9000.0, 0.022, 12000.0, 1.88, 16300.0, 4800000.0, 0.00035, 0.0175, 100000000.0,
        444000000000.0, 1240.0, 2.1, 5.78, 0.0474, 1780.0, 3.12
    ]),
    y0=np.array([
        0.0, 0.2, 0.0, 0.04, 0.0, 0.0, 0.1, 0.3, 0.01, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0,
        0.0, 0.007, 0.0, 0.0, 0.0
    ]),
    end=60,
    reference=np.array([
        0.05646255480022769, 0.1342484130422339, 4.139734331099427e-09,
        0.005523140207484359, 2.018977262302196e-07, 1.464541863493966e-07,
        0.07784249118997964, 0.3245075353396018, 0.007494013383880406,
        1.622293157301561e-08, 1.135863833257075e-08, 0.002230505975721359,
        0.000208716288279863, 1.396921016840158e-05, 0.008964884856898295,
        4.352846369330103e-18, 0.006899219696263405, 0.0001007803037365946,
        1.772146513969984e-06, 5.682943292316392e-05
    ]),
)
CHEMAKZO = StiffProblem(
    _chemakzo,
    parameters=np.array([18.7, 0.58, 0.09, 0.42, 34.4, 3.3, 115.83, 0.9, 737.0]),
    y0=np.array([0.444, 0.00123, 0.0, 0.007, 0.0, 0.35999964]),
    end=180,
    reference=np.array([
        0.1150794920661702, 0.001203831471567715, 0.1611562887407974,
        0.0003656156421249283, 0.01708010885264404, 0.004873531310307455
    ]),
    mass=np.diag([1.0, 1, 1, 1, 1, 0]),
)
# fmt: on
