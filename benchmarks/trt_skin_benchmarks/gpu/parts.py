"""A part of the GPU check: a command with a time limit, what came of it, and the report of all.

Parts run from a checkout as if it were installed, with no build tool.
"""

import json
import os
import subprocess
import time
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[3]
JPEG_DECODER = "simplejpeg" if find_spec("simplejpeg") else "Pillow, as simplejpeg is missing"
# The runtime gives to Pillow any file that simplejpeg declines.
_DECLINING = "def decode_jpeg(*_, **__):\n    raise ValueError('simplejpeg is not installed')\n"
_LOG_LINES = 80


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


def bare_environment(scratch: Path) -> dict[str, str]:
    """Variables under which Python finds the packages, and their entry points in `scratch`."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project = settings["project"]
    stub = scratch / f"trt_skin-{project['version']}.dist-info"
    stub.mkdir(parents=True, exist_ok=True)
    (stub / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    (stub / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in project["entry-points"].items()
        )
    )
    if JPEG_DECODER != "simplejpeg":
        (scratch / "simplejpeg.py").write_text(_DECLINING)
    packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    folders = [scratch, *((ROOT / package).parent for package in packages), ROOT]
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    flags = dict.fromkeys(["PYTHONUNBUFFERED", "PYTHONUTF8", "HF_HUB_OFFLINE"], "1")
    return os.environ | flags | {"PYTHONPATH": path}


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
    outcome = Outcome(
        part.name, status, time.monotonic() - start, log.read_text("utf-8", "replace")
    )
    if part.result is not None:
        with suppress(OSError, ValueError, ElementTree.ParseError):  # absent, or cut short
            (_read_junit if part.result.suffix == ".xml" else _read_json)(part.result, outcome)
        if status == "passed" and not outcome.rows:
            outcome.status = "skipped" if outcome.skipped else "failed"
    return outcome


def _wait(command: list[str], limit: float, environment: dict[str, str], output: Any) -> str:
    import psutil

    pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, **pipes)
    try:
        return "failed" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        if process.poll() is None:
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            for child in children:  # which would hold on to the GPU
                with suppress(psutil.NoSuchProcess):
                    child.kill()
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


def render(heading: Mapping[str, str], outcomes: Sequence[Outcome]) -> str:
    summary = [
        {"part": each.name, "status": each.status, "seconds": round(each.seconds)}
        for each in outcomes
    ]
    blocks = ["# GPU check", _bullets(heading), _table(summary)]
    if skipped := [f"- {each.name}: {what}" for each in outcomes for what in each.skipped]:
        blocks += ["## Skipped", "\n".join(skipped)]
    for outcome in outcomes:
        if outcome.status == "skipped":
            continue
        blocks += [f"## {outcome.name}: {outcome.status}", _bullets(outcome.facts)]
        blocks.append(_table(outcome.rows))
        if outcome.status != "passed" or not outcome.rows:
            blocks.append("\n".join(["```", *outcome.log.splitlines()[-_LOG_LINES:], "```"]))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        label = prefix + name.replace("_", " ")
        if isinstance(value, Mapping):
            yield from _flat(value, f"{label}, ")
        elif isinstance(value, bool):
            yield label, "yes" if value else "no"
        elif isinstance(value, float):
            yield label, f"{value:.5g}"
        else:
            yield label, " ".join(str(value).replace("|", "/").split())


def _bullets(values: Mapping[str, Any]) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in _flat(values))


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    cells = [dict(_flat(row)) for row in rows]
    columns = list(dict.fromkeys(name for row in cells for name in row))
    lines = [columns, ["---"] * len(columns), *([r.get(c, "") for c in columns] for r in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""
