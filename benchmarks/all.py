"""Every workload, each in a process of its own. The manual quotes the final table.

python benchmarks/all.py [--publish] [WORKLOAD ...]

A workload is a script with its arguments, such as "pde.py bratu". `--publish` writes the
figures into the manual and the README.

`.ci/device benchmarks` runs those that suit an accelerator.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile

from publish import publish
from summary import ROWS
from timing import print_table

WORKLOADS = [
    "stiff.py",
    "stiff_batch.py",
    "ensembles.py",
    "default_stepper.py",
    "stochastic.py",
    "stochastic.py memory",
    "delays.py",
    "batches.py",
    "work_precision.py",
    "neural_ode.py",
    "relu.py",
    "convolutions.py",
    "roots.py",
    "equilibrium.py layer",
    "quadratic.py",
    "control.py",
    "pde.py bratu",
    "pde.py contrast",
    "multigrid.py 1000 2",
    "multigrid.py 100 3",
    "heat.py",
    "torch_overhead.py",
    "torch_training.py",
    "torch_equilibrium.py",
    "torch_ode.py",
    "torch_stochastic.py",
    "tensorflow_overhead.py",
    "pyadjoint_jacobians.py",
    "equilibrium.py memory",
    "torch_training.py memory",
    "long_gradient.py",
    "growth.py",
    "thresholds.py",
    "first_call.py",
    "multistart.py",
    "hock_schittkowski.py",
    "boundary_values.py",
]


def main(workloads, publishes):
    failed = []
    with tempfile.NamedTemporaryFile("r") as rows:
        options = {
            "cwd": pathlib.Path(__file__).parent,
            "env": os.environ | {ROWS: rows.name},
        }
        for workload in workloads:
            print(f"\n## {workload}\n", flush=True)
            if subprocess.run([sys.executable, *workload.split()], **options).returncode:
                failed.append(workload)
        if table := [json.loads(row) for row in rows]:
            print("\n## Every race: warm times, with long first calls in brackets\n")
            print_table(table)
        if publishes:
            publish([list(row.values()) for row in table])
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--publish", action="store_true")
    options = parser.parse_args()
    main(options.workloads, options.publish)
