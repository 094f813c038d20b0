"""The check's report, in Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trt_skin_benchmarks.gpu.parts import Outcome

_LOG_LINES = 80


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
