"""The 54 nonlinear regressions of NIST's Statistical Reference Datasets.

    python benchmarks/nist.py FOLDER [--peer]

FOLDER holds their 27 `.dat` files. Each is fitted from both of its starts, and passes
with four certified digits in every parameter. The last column has the certified digits of
the standard errors there. `--peer` adds Optimistix's Levenberg-Marquardt.
"""

import argparse
import dataclasses
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax.numpy import exp
from timing import print_table

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)

MAX_STEPS = 10_000


def rational(b, x):
    split = (len(b) + 1) // 2
    return jnp.polyval(b[:split][::-1], x) / (1 + x * jnp.polyval(b[split:][::-1], x))


def decay_and_peaks(b, x):
    peak = lambda height, centre, width: height * exp(-(((x - centre) / width) ** 2))
    return b[0] * exp(-b[1] * x) + peak(*b[2:5]) + peak(*b[5:8])


def cycles(b, x):
    def wave(period, cosine, sine):
        angle = 2 * jnp.pi * x / period
        return cosine * jnp.cos(angle) + sine * jnp.sin(angle)

    return b[0] + wave(12, *b[1:3]) + wave(*b[3:6]) + wave(*b[6:9])


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD|Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut.": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss.": decay_and_peaks,
    "Hahn1|Kirby2|Thurber": rational,
    "Lanczos.": lambda b, x: b[::2] @ exp(-jnp.outer(b[1::2], x)),
    "MGH09": lambda b, x: b[0] * x * (x + b[1]) / (x * (x + b[2]) + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1:3] @ exp(-jnp.outer(b[3:], x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, heat: b[0] - b[1] * x * exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] * (1 + exp(b[1] - b[2] * x)) ** (-1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / jnp.pi,
}


@dataclasses.dataclass
class Dataset:
    name: str
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray
    response: np.ndarray
    predictors: np.ndarray

    @classmethod
    def read(cls, path):
        text = path.read_text()
        rows = re.findall(r"(?m)^\s*b\d+\s*=((?:[ \t]+\S+){4})", text)
        table = np.array([row.split() for row in rows], float).T
        data = np.loadtxt(text.rsplit("Data:", 1)[1].splitlines()[1:]).T
        response = np.log(data[0]) if path.stem == "Nelson" else data[0]
        return cls(path.stem, table[:2], table[2], table[3], response, data[1:])

    def misfit(self, b, _):
        (model,) = (f for names, f in MODELS.items() if re.fullmatch(names, self.name))
        return model(b, *self.predictors) - self.response


def digits(found, certified):
    error = np.max(np.abs(np.nan_to_num(found) / certified - 1))
    return -np.log10(max(error, 1e-11))


def ours(misfit, start):
    sol = iad.least_squares(misfit, start, max_steps=MAX_STEPS, throw=False)
    return sol.value, sol.ok, sol.stats["steps"]


def peer(misfit, start):
    solver = optx.LevenbergMarquardt(rtol=1e-12, atol=1e-14)
    sol = optx.least_squares(misfit, solver, start, max_steps=MAX_STEPS, throw=False)
    return sol.value, sol.result == optx.RESULTS.successful, sol.stats["num_steps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    datasets = [Dataset.read(path) for path in sorted(options.folder.glob("*.dat"))]
    if not datasets:
        parser.error(f"{options.folder} holds no .dat file")
    for fit in [ours, peer] if options.peer else [ours]:
        rows, passed, steps_in_all = [], 0, 0
        for data in datasets:
            for number, start in enumerate(data.starts, 1):
                b, ok, steps = fit(data.misfit, start)
                passed += bool(ok) and digits(b, data.certified) >= 4
                errors = iad.uncertainty(data.misfit, b).standard_errors
                steps_in_all += int(steps)
                row = {"fit": f"{data.name} {number}", "ok": str(ok), "steps": str(steps)}
                row["digits"] = f"{digits(b, data.certified):.1f}"
                row["of its errors"] = f"{digits(errors, data.deviations):.1f}"
                rows.append(row)
        print_table(rows)
        print(f"\n{fit.__name__}: {passed} of {len(rows)}, in {steps_in_all} steps\n")


if __name__ == "__main__":
    main()
