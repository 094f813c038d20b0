"""A run of `infer` with no output folder: a table, or JSON Lines."""

import errno
import sys
from contextlib import closing
from itertools import islice

from trt_skin.answers.columns import Columns
from trt_skin.answers.steady import Steadier
from trt_skin.bundle import Bundle
from trt_skin.cli.run import Call, report_left_out
from trt_skin.model import Model
from trt_skin.outputs.options import OutputOptions
from trt_skin.outputs.reports import kept_names
from trt_skin.outputs.rows import TerminalTable, json_line
from trt_skin.result import Result
from trt_skin.sources.inputs import Input, Task
from trt_skin.sources.listing import ManifestInput
from trt_skin.workers.worker import Work


class _Printed:
    """A stream's `finish`, which gives a status and a line. A still comes back to be steadied."""

    def __init__(self, bundle: Bundle, outputs: OutputOptions, as_table: bool) -> None:
        self._columns, self._features = Columns(bundle.metadata.classes), outputs.features
        self._kept_names = kept_names(self._columns, outputs.keep)
        self.table = TerminalTable(bundle) if as_table else None

    def __call__(self, work: Work) -> tuple[str, str | tuple[Result, list[str]]]:
        result, kept = work.result, work.task.tag
        if result.frame is None:
            return result.status, self.line(result, kept)
        _ = result.measures  # here, and not on the thread that prints
        return result.status, (result, kept)

    def line(self, result: Result, kept: list[str]) -> str:
        if self.table:
            return self.table.line(result)
        row = self._columns.row(self._columns.values(result))
        row.update(zip(self._kept_names, kept, strict=True))
        if self._features:
            row["features"] = None if result.features is None else result.features.tolist()
        return json_line(row)


def print_results(call: Call, model: Model) -> int:
    """Print a table or JSON Lines, and return how many inputs failed."""
    listing, outputs = call.listing, call.outputs
    as_table = sys.stdout.isatty() and not (outputs.jsonl or outputs.features or outputs.keep)
    printed, steadier = _Printed(model.bundle, outputs, as_table), Steadier(model.bundle)

    def task_of(given: Input) -> Task:
        kept = given.cells(outputs.keep) if isinstance(given, ManifestInput) else {}
        return Task(given, tag=[kept.get(title, "") for title in outputs.keep])

    tasks = map(task_of, islice(listing.inputs(), call.shard[0], None, call.shard[1]))
    failed = 0
    if printed.table:
        _show(printed.table.header())
    try:
        with closing(model.answer(tasks, printed, listing, workers=call.workers)) as chunks:
            for chunk in chunks:
                text = ""
                for status, line in chunk:
                    failed += status == "error"
                    if not isinstance(line, str):
                        steadier.apply(line[0])
                        line = printed.line(*line)
                    text += line
                _show(text)
    finally:
        report_left_out(listing)
    return failed


def _show(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        if error.errno == errno.EINVAL:  # which is how Windows reports a closed pipe
            raise BrokenPipeError from error
        raise
