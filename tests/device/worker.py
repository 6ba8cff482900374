"""A pytest plugin by which several processes share out a run, through a folder.

Each collects every test, and runs those whose file it is the first to create. That file
then holds the outcome, so a process that crashes or hangs costs one test.
"""

import faulthandler
import json
import os
import pathlib
import re
import zlib
from collections.abc import Iterator
from typing import Any

import pytest

# The environment variable that names the folder.
FOLDER = "IMPLICIT_AD_DEVICE_FOLDER"
# Neighbours often share a compiled program, so they are claimed together.
_TOGETHER = 4
_MAX_SECONDS = 240
_OPTIONAL = "casadi cloudpickle diffrax hypothesis jaxopt matplotlib pyamg sklearn tqdm "
_OPTIONAL += "torch torchdiffeq tensorflow keras pyadjoint"
_ABSENT = re.compile(
    r"ModuleNotFoundError: (?:No module named '|This feature needs )(\w+)"
)


def absent_package(text: str) -> str | None:
    """The optional package whose absence is the error in `text`, if any."""
    return next((x for x in _ABSENT.findall(text) if x in _OPTIONAL.split()), None)


def _folder() -> pathlib.Path:
    return pathlib.Path(os.environ[FOLDER])


def _note(name: str, outcome: str, detail: str = "", seconds: float = 0) -> None:
    if outcome == "failed" and (package := absent_package(detail)):
        outcome, detail = "absent", package
    entry = {"name": name, "outcome": outcome, "detail": detail, "seconds": seconds}
    # Renamed, so that a process that is stopped leaves no half of a file.
    draft = _folder() / f"{os.getpid()}.draft"
    draft.write_text(json.dumps(entry))
    draft.replace(_folder() / f"{zlib.crc32(name.encode())}-{len(name)}.json")


def _claimed(items: list[pytest.Item]) -> Iterator[pytest.Item]:
    for start in range(0, len(items), _TOGETHER):
        try:
            (_folder() / f"{start}.claim").touch(exist_ok=False)
        except FileExistsError:
            continue
        for item in items[start : start + _TOGETHER]:
            _note(item.nodeid, "not reached")
        yield from items[start : start + _TOGETHER]


def pytest_runtestloop(session: pytest.Session) -> bool:
    (_folder() / "collected").write_text(str(len(session.items)))
    claimed = _claimed(session.items)
    item = next(claimed, None)
    while item is not None:
        following = next(claimed, None)
        _note(item.nodeid, "unfinished", f"in process {os.getpid()}")
        faulthandler.dump_traceback_later(_MAX_SECONDS, exit=True)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        item = following
    faulthandler.cancel_dump_traceback_later()
    return True


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _note(report.nodeid, "failed", report.longreprtext)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _note(report.nodeid, report.outcome, report.longreprtext, report.duration)
