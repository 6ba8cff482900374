"""No success is false, in random problems of every kind. `--long` draws 100,000.

A value that is `ok`, or a finite derivative, may be off by ten times the larger of the
tolerance and `kappa * eps`, and never by more than 1%. Of the regular problems with
`kappa` below `eps**-0.5`, or `eps**-0.25` if they are nonlinear, one in 1,000 may fail.

A seed stands for one program: a kind of problem, a dtype and a backend. To see one draw,
its answers and what the library makes of it, or to get it with `draw(seed, index)`:

    python -m tests.nonlinear.test_draws SEED INDEX
"""

import collections
import dataclasses
import functools
import itertools
import pprint
import sys

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

from tests.nonlinear import draw_answers, draw_solves, draws

# Every kind of solve and every backend is here, and each dtype four times.
QUICK = [
    ("root", "float32", "vmap"),
    ("root", "float64", "lineax"),
    ("fixed_point", "float32", "krylov"),
    ("minimum", "float64", "sparse"),
    ("fit", "float32", "dense"),
    ("quadratic", "float32", "tiny"),
    ("constrained", "float64", "dense"),
    ("complementarity", "float64", "tiny"),
]
EVERY = itertools.product(draws.PROBLEMS, draw_answers.TOLERANCES, draw_solves.BACKENDS)
PROGRAMS = QUICK + [program for program in EVERY if program not in QUICK]
SEEDS = {"quick": len(QUICK), "long": len(PROGRAMS)}
# Enough members for `vmap` to take its path for large batches.
BATCH = 232
BATCHES = {"quick": 1, "long": 4}
FAILURE_RATE = 1e-3


@dataclasses.dataclass(frozen=True)
class Fault:
    what: str
    kappa: float
    error: float = 0.0
    allowance: float = 0.0

    def __str__(self):
        text = f"{self.what}, kappa {self.kappa:.2g}"
        if self.allowance:
            text += f", error {self.error:.2g}, allowance {self.allowance:.2g}"
        return text


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`false` is a wrong success. `failure` is a failure of an `easy` problem."""

    seed: int
    index: int
    family: str
    easy: bool
    false: Fault | None
    failure: Fault | None


def draw(seed, index):
    kind, dtype, backend = PROGRAMS[seed]
    rng = np.random.default_rng([seed, index])
    return draws.random_problem(rng, kind, dtype, draw_solves.BACKENDS[backend][0])


def derivative_errors(problem, answer, outcome):
    """Each mode's error, beside its product or a typical one, whichever is larger."""
    scale = problem.frame.scale(answer.x)
    matrix = answer.derivative / scale[:, None]
    products = {
        "forward": (outcome.forward / scale, matrix, problem.data["tangent"]),
        "reverse": (outcome.reverse, matrix.T, problem.data["cotangent"] * scale),
    }
    norm, errors = np.linalg.norm, {}
    for mode, (found, operator, vector) in products.items():
        typical = norm(operator) * norm(vector) / np.sqrt(len(vector))
        right = operator @ vector
        errors[mode] = norm(found - right) / max(norm(right), typical)
    return errors


def finite_modes(problem, outcome):
    # A gradient says nothing of a change that makes constraints inconsistent.
    apart = problem.family == "dependent, moved apart" and outcome.ok
    modes = ["forward"] if apart else ["forward", "reverse"]
    # An entry that does not depend on the solve, as at a bound, may stay finite.
    return [mode for mode in modes if np.isfinite(getattr(outcome, mode)).all()]


def disagreement(problem, answer, outcome):
    """How a success differs from one answer, if it does."""
    frame = problem.frame
    finite = np.isfinite(outcome.x).all()
    error = answer.error(outcome.x, frame) if finite else np.inf
    if not error <= frame.allowance(answer.kappa):
        return Fault("wrong value", answer.kappa, error, frame.allowance(answer.kappa))
    modes = finite_modes(problem, outcome)
    if not modes:
        return None
    if answer.derivative is None:
        return Fault(f"a {modes[0]} derivative where there is none", answer.kappa)
    errors, kappa = derivative_errors(problem, answer, outcome), answer.derivative_kappa
    mode = max(modes, key=errors.get)
    if errors[mode] <= frame.allowance(kappa):
        return None
    return Fault(f"wrong {mode} derivative", kappa, errors[mode], frame.allowance(kappa))


def false_success(problem, outcome):
    if not outcome.ok:
        finite = finite_modes(problem, outcome)
        return Fault("a derivative of a failure", problem.kappa) if finite else None
    if not problem.answers:
        return Fault("success with no solution", np.inf)
    faults = [disagreement(problem, answer, outcome) for answer in problem.answers]
    if None in faults:
        return None
    return min(faults, key=lambda fault: (fault.what == "wrong value", fault.error))


def judge(seed, index, problem, outcome):
    limit = problem.frame.eps**-0.5
    if PROGRAMS[seed][0] == "fixed_point":
        # Anderson promises only what plain iteration does, which gains a factor of e in
        # about `kappa` steps, and diverges from beyond the repelling root of a pair.
        contracts = problem.family != "close pair"
        limit = min(limit, draw_solves.ANDERSON_STEPS / 25) if contracts else 0
    if problem.curved:
        # The valley is then so narrow and bent that no local method is sure to follow it.
        limit = min(limit, problem.frame.eps**-0.25)
    easy = problem.regular and problem.kappa < limit
    differentiated = len(finite_modes(problem, outcome)) == 2
    failure = None
    if easy and not outcome.ok:
        failure = Fault(outcome.result, problem.kappa)
    elif easy and problem.derivative_kappa < limit and not differentiated:
        failure = Fault("no derivative", problem.derivative_kappa)
    false = false_success(problem, outcome)
    return Verdict(seed, index, problem.family, easy, false, failure)


def batch(seed, number):
    """Each index in a batch, with its problem and what the library made of it."""
    kind, _, backend = PROGRAMS[seed]
    indices = range(number * BATCH, (number + 1) * BATCH)
    problems = [draw(seed, index) for index in indices]
    with jax.default_device("cpu" if backend == "sparse" else None):
        outcomes = draw_solves.outcomes(kind, backend, problems)
    return list(zip(indices, problems, outcomes, strict=True))


@functools.cache
def hunt(seed, length):
    batches = (batch(seed, number) for number in range(BATCHES[length]))
    return [judge(seed, *member) for members in batches for member in members]


def report(verdicts, field):
    """The counts of a field's faults by family, and the first few of each sort."""
    totals = collections.Counter((v.seed, v.family) for v in verdicts)
    groups = collections.defaultdict(list)
    for verdict in verdicts:
        if fault := getattr(verdict, field):
            groups[verdict.seed, verdict.family, fault.what].append(verdict)
    counts, examples = [], []
    for (seed, family, what), group in sorted(groups.items()):
        name = f"{' '.join(PROGRAMS[seed])}, {family}"
        counts.append(f"{name}: {what} in {len(group)} of {totals[seed, family]}")
        examples += [
            f"seed {seed} index {v.index}, {name}: {getattr(v, field)}" for v in group[:3]
        ]
    return "\n".join([*counts, "", *examples])


@pytest.fixture
def length(request):
    return "long" if request.config.getoption("long") else "quick"


def test_no_success_is_false_and_easy_problems_are_solved(seed, length):
    verdicts = hunt(seed, length)
    easy = [verdict for verdict in verdicts if verdict.easy]
    assert len(easy) > len(verdicts) / 20
    messages = []
    if any(verdict.false for verdict in verdicts):
        messages.append(f"False successes:\n{report(verdicts, 'false')}")
    # One program has too few draws to show the rate, only to rule it out.
    plausible = scipy.stats.binom.isf(1e-3, len(easy), FAILURE_RATE)
    if sum(bool(verdict.failure) for verdict in easy) > plausible:
        messages.append(f"Failures of easy problems:\n{report(easy, 'failure')}")
    if messages:
        pytest.fail("\n\n".join(messages), pytrace=False)


RARE = {
    "a triple root's Jacobian is level on one side": (9, 76),
    "an error and its noise cancel": (9, 229),
    "a small unknown is not a zero": (9, 3),
    "a fourfold root is no set of solutions": (9, 503),
    "one entry stays behind as the rest drift": (2, 831),
    "factors do not resolve a fit's Hessian": (57, 94),
    "an iteration misses a fit's weakest direction": (53, 149),
    "constraints are independent by under half the digits": (86, 93),
    "dependent rows hide a nearly dependent one": (86, 6),
    "a small curvature is no zero": (86, 291),
    "inequalities contradict each other by less than the tolerance": (81, 594),
    "a bound presses only by the rounding of other equations": (98, 614),
    "an iteration fails on nearly parallel rows": (77, 176),
    "a refinement's iteration fails": (77, 296),
    "a row that does not bind outweighs the rest": (65, 81),
    "a stalled iteration has met a singular matrix": (65, 107),
    "a random probe misses the weak direction": (31, 738),
    "only the test of the value finds a minimum flat": (43, 532),
    "a sparse factorisation pins a nearly dependent row": (88, 49),
    "an uncorrected point seems to press on a bound": (105, 70),
    "a small curvature is not that of a curved set": (76, 697),
    "nor is one that a point's error outweighs": (82, 44),
    "a solver that has stalled on a contradiction is not sent on": (103, 829),
}


@pytest.mark.parametrize("place", RARE.values(), ids=RARE.keys())
def test_no_success_is_false_where(place):
    (kind, _, backend), problem = PROGRAMS[place[0]], draw(*place)
    backend = "unaided" if backend == "krylov" else backend
    (outcome,) = draw_solves.outcomes(kind, backend, [problem])
    assert false_success(problem, outcome) is None


def test_at_most_one_easy_problem_in_a_thousand_fails(length):
    """It reuses the solves of the test above, if they ran in this process."""
    if length == "quick":
        pytest.skip("needs the draws of a long run")
    easy = []
    for seed in range(SEEDS[length]):
        easy += [verdict for verdict in hunt(seed, length) if verdict.easy]
        jax.clear_caches()
    count = sum(bool(verdict.failure) for verdict in easy)
    if count > FAILURE_RATE * len(easy):
        message = f"{count} of {len(easy)} failed:\n{report(easy, 'failure')}"
        pytest.fail(message, pytrace=False)


@pytest.mark.parametrize(
    ("arithmetic", "n"), [(draw_answers.in_long_double, 3), (draw_answers.in_mpmath, 14)]
)
def test_the_references_invert_a_hilbert_matrix(arithmetic, n):
    multiple = np.lcm.reduce(np.arange(1, 2 * n))
    whole = (multiple // (1 + np.add.outer(range(n), range(n)))).astype(float)
    right = scipy.linalg.invhilbert(n, exact=True).astype(float)
    np.testing.assert_allclose(arithmetic(whole, multiple * np.eye(n)), right, rtol=1e-12)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    seed, index = map(int, sys.argv[1:])
    _, problem, outcome = batch(seed, index // BATCH)[index % BATCH]
    for part in (PROGRAMS[seed], problem, outcome, judge(seed, index, problem, outcome)):
        pprint.pprint(part)
