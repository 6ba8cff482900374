"""Every workload, each in a process of its own. The manual quotes what this prints.

python benchmarks/all.py
"""

import pathlib
import subprocess
import sys

WORKLOADS = [
    "stiff.py",
    "stiff_batch.py",
    "work_precision.py",
    "roots.py",
    "equilibrium.py layer",
    "pde.py bratu",
    "pde.py contrast",
    "heat.py",
    "torch_overhead.py",
    "torch_equilibrium.py",
    "torch_ode.py",
    "tensorflow_overhead.py",
    "pyadjoint_jacobians.py",
    "equilibrium.py memory",
    "long_gradient.py",
    "growth.py",
    "thresholds.py",
]

if __name__ == "__main__":
    failed = []
    for workload in WORKLOADS:
        print(f"\n## {workload}\n", flush=True)
        command = [sys.executable, *workload.split()]
        if subprocess.run(command, cwd=pathlib.Path(__file__).parent).returncode:
            failed.append(workload)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
