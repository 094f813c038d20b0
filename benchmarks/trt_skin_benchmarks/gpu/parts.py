"""One part of the check: a command with a time limit, and what came of it."""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from trt_skin_benchmarks.gpu.checkout import ROOT


@dataclass(frozen=True)
class Part:
    name: str
    command: list[str]
    seconds: float  # its share of the time
    result: Path | None = None  # the JSON or JUnit file that the command writes
    skip: str | None = None  # why it cannot run here


@dataclass
class Outcome:
    name: str
    status: str  # passed, failed, timed out or skipped
    seconds: float = 0
    log: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # what was left out, and why


def run_part(part: Part, limit: float, environment: dict[str, str], scratch: Path) -> Outcome:
    """Never raises for the part's sake, and keeps whatever it wrote before it failed."""
    if part.skip:
        return Outcome(part.name, "skipped", skipped=[part.skip])
    start, log = time.monotonic(), scratch / f"{part.name}.log"
    with log.open("w") as output:
        try:
            status = _wait(part.command, limit, environment, output)
        except OSError as error:
            status = "failed"
            print(error, file=output)
    outcome = Outcome(part.name, status, time.monotonic() - start, log.read_text(errors="replace"))
    if part.result is not None:
        with suppress(OSError, ValueError, ElementTree.ParseError):  # absent, or cut short
            (_read_junit if part.result.suffix == ".xml" else _read_json)(part.result, outcome)
        if status == "passed" and not outcome.rows:
            outcome.status = "skipped" if outcome.skipped else "failed"
    return outcome


def _wait(command: list[str], limit: float, environment: dict[str, str], output: Any) -> str:
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    try:
        return "failed" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        if process.poll() is None:  # with its children, which would hold on to the GPU
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _read_json(path: Path, outcome: Outcome) -> None:
    outcome.facts = json.loads(path.read_bytes())
    outcome.rows, outcome.skipped = outcome.facts.pop("rows", []), outcome.facts.pop("skipped", [])


def _read_junit(path: Path, outcome: Outcome) -> None:
    counts: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    for case in ElementTree.parse(path).iter("testcase"):
        if (skipped := case.find("skipped")) is not None:
            reasons[skipped.get("message", "")] += 1
        else:
            failed = any(child.tag in ("failure", "error") for child in case)
            counts["failed" if failed else "passed"] += 1
    outcome.rows = [dict(counts)] if counts else []
    outcome.skipped = [f"{count} of the tests: {reason}" for reason, count in reasons.items()]
