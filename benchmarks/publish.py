"""Writes the races that were run into the manual, and the README's table from those.

python benchmarks/all.py --publish [WORKLOAD ...]
"""

import itertools
import pathlib
import re
from collections.abc import Iterable

ROOT = pathlib.Path(__file__).parents[1]
MANUAL, README = ROOT / "docs" / "benchmarks.md", ROOT / "README.md"

Row = list[str]

_RACES = "| Problem | Ours | Beside | Its time | Over ours |\n" + "| --- " * 5 + "|\n"
_HEADLINES = "| Workload | Peer | Times faster |\n|---|---|---|\n"
# For each workload and peer of the README, a pattern for its problems and one for rivals.
HEADLINES = {
    ("Stiff kinetics (ROBER, HIRES, POLLU)", "Tuned Diffrax"): ("[A-Z]+$", "Diffrax"),
    ("1,000 stiff systems", "Tuned Diffrax"): ("1,000 ROBER", "Diffrax"),
    ("2,000 Lorenz systems", "Tuned Diffrax"): ("2,000 Lorenz", "Diffrax"),
    ("1,024 paths of an SDE", "Diffrax, in reverse mode"): ("1,024 paths", ".*reverse"),
    ("1,024 paths of an SDE", "Diffrax, in forward mode"): ("1,024 paths", "D.*forward"),
    ("Mackey and Glass's delay equation", "jitcdde, value alone"): ("Mackey", "jitcdde"),
    ("Six boundary value problems", "SciPy, value alone"): ("Boundary", "SciPy"),
    ("A cart-pole's optimal control", "IPOPT, value alone"): ("A cart-pole", "IPOPT"),
    ("10,000 small roots", "Optimistix"): ("10,000 roots", "Optimistix"),
    ("A stiff heat equation", "SciPy's sparse Radau, value alone"): ("Heat", "SciPy"),
    ("A high-contrast PDE, 128²", "A SciPy Newton loop"): ("High-contrast", "SciPy"),
    ("Bratu's equation, a million unknowns", "Newton on PyAMG"): ("Bratu", ".*PyAMG"),
    ("An equilibrium layer", "Tuned JAXopt"): ("Equilibrium layer,", "JAXopt"),
    ("128 quadratic programs", "qpax, with gradients 10% off"): ("128 quad", "qpax"),
    ("Four small neural ODEs in Torch", "torchdiffeq"): (
        "The spiral|A 64 × 16|A latent ODE|A normalising",
        "torchdiffeq",
    ),
    ("A convolutional ODE block in Torch", "torchdiffeq"): ("A conv", "torchdiffeq"),
    ("A small latent SDE in Torch", "torchsde"): ("A latent SDE, by", "torchsde"),
    ("A dense equilibrium layer in Torch", "TorchDEQ"): ("Equilibrium", "TorchDEQ"),
    ("A convolutional equilibrium layer in Torch", "TorchDEQ"): ("Conv", "TorchDEQ"),
}


def _table(header: str) -> re.Pattern:
    return re.compile(re.escape(header) + r"((?:\|.*\n)*)")


def _parsed(lines: str) -> list[Row]:
    return [[x.strip() for x in line.split("|")[1:-1]] for line in lines.splitlines()]


def _written(rows: Iterable[Row]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _by_problem(rows: list[Row]) -> dict[str, list[Row]]:
    """A row with no problem of its own has that of the row above."""
    names = itertools.accumulate((row[0] for row in rows), lambda last, x: x or last)
    races: dict[str, list[Row]] = {}
    for name, row in zip(names, rows, strict=True):
        races.setdefault(name.removesuffix(" ‡"), []).append(row)
    return races


def with_races(manual: str, rows: list[Row]) -> str:
    """The `manual`, with new figures for its problems that are among the `rows`."""
    new = _by_problem(rows)

    def renewed(table: re.Match) -> str:
        races = _by_problem(_parsed(table[1])).items()
        return _RACES + "".join(_written(new.pop(name, old)) for name, old in races)

    manual = _table(_RACES).sub(renewed, manual)
    for name in new:
        print(f"The manual has no row for this race: {name}")
    return manual


def with_headlines(readme: str, manual: str) -> str:
    races = _by_problem(_parsed("".join(_table(_RACES).findall(manual))))

    def ratios(problem: str, rival: str) -> str:
        number = lambda text: float(text.replace(",", ""))
        each = (rows for name, rows in races.items() if re.match(problem, name))
        rivals = ([row[-1] for row in rows if re.match(rival, row[2])] for rows in each)
        # Each race counts with the peer at its best.
        found = [min(ratios, key=number) for ratios in rivals if ratios]
        least, most = min(found, key=number), max(found, key=number)
        span = least if least == most else f"{least} to {most}"
        if number(least) >= 1:
            return span
        return f"{span}, so slower" + (" on some" if number(most) >= 1 else "")

    rows = ([*labels, ratios(*patterns)] for labels, patterns in HEADLINES.items())
    return _table(_HEADLINES).sub(lambda _: _HEADLINES + _written(rows), readme)


def publish(rows: list[Row]) -> None:
    manual = with_races(MANUAL.read_text(encoding="utf-8"), rows)
    readme = with_headlines(README.read_text(encoding="utf-8"), manual)
    MANUAL.write_text(manual, encoding="utf-8")
    README.write_text(readme, encoding="utf-8")
