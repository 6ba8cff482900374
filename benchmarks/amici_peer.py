"""AMICI's side of `published.py`: `amici_peer.py PROBLEM.yaml BUILD_FOLDER`.

It prints one line of JSON. Only the solver's own time counts, not that of the Python
that sets each condition up. A model that is in the folder already is not built again.
"""

import json
import os
import statistics
import sys
from pathlib import Path

import petab.v1 as petab
from amici.importers.petab.v1 import import_petab_problem
from amici.sim.sundials import SensitivityMethod, SensitivityOrder
from amici.sim.sundials.petab.v1 import simulate_petab

RTOL, ATOL = 1e-8, 1e-10


def built(problem, folder: Path):
    """The model, and the CPU seconds that building it took, with the compiler's."""
    record, start = folder / "seconds", sum(os.times()[:4])
    model = import_petab_problem(problem, folder / "model", verbose=False)
    if not record.exists():
        record.write_text(str(sum(os.times()[:4]) - start))
    return model, float(record.read_text())


def spread(run) -> float:
    """The time if each condition, longest first, went to the core that is free first."""
    cores = [0.0] * os.cpu_count()
    for time in sorted((data.cpu_time_total for data in run["rdatas"]), reverse=True):
        cores[cores.index(min(cores))] += time / 1e3
    return max(cores)


def gradient(problem, model, mode: str) -> dict:
    solver = model.create_solver()
    solver.set_relative_tolerance(RTOL)
    solver.set_absolute_tolerance(ATOL)
    solver.set_max_steps(10**6)
    solver.set_sensitivity_order(SensitivityOrder.first)
    solver.set_sensitivity_method(getattr(SensitivityMethod, mode))
    options = {"amici_model": model, "solver": solver, "scaled_gradients": True}
    runs = [simulate_petab(problem, **options) for _ in range(7)]
    spent = lambda run: sum(data.cpu_time_total for data in run["rdatas"]) / 1e3
    slopes = runs[0]["sllh"] or {}
    return {
        "warm": statistics.median(map(spent, runs)),
        "spread": statistics.median(map(spread, runs)),
        "gradient": {name: -slope for name, slope in slopes.items()},
    }


def main() -> None:
    problem = petab.Problem.from_yaml(sys.argv[1])
    model, seconds = built(problem, Path(sys.argv[2]))
    modes = {mode: gradient(problem, model, mode) for mode in ("forward", "adjoint")}
    print(json.dumps({"first": seconds, "modes": modes}))


if __name__ == "__main__":
    main()
