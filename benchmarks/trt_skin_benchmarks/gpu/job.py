"""What the measuring parts share: their command line, their images and their result file."""

import json
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import click

import trt_skin
from trt_skin.backends.base import Frame
from trt_skin.backends.cuda import presence
from trt_skin.backends.select import Choice, auto_choices
from trt_skin.bundle import Bundle
from trt_skin.decode import read_frame
from trt_skin.errors import TrtSkinError
from trt_skin.files import write_atomically
from trt_skin.model import Model
from trt_skin_benchmarks.trials import SMALL_SIZE, generated

MOST_IMAGES = 200


@dataclass
class Job:
    out: Path
    bundle: Bundle
    folder: Path | None
    rehearse: bool
    scratch: Path
    rows: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: bool = False

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda:0"

    def amount(self, on_gpu: Any, in_rehearsal: Any) -> Any:
        return in_rehearsal if self.rehearse else on_gpu

    @cached_property
    def images(self) -> list[Path]:
        if self.folder is not None:
            found = sorted(
                p for p in self.folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg")
            )
            if not found:
                raise TrtSkinError(f"{self.folder} holds no JPEG files: give a folder that does")
            return found[: self.amount(MOST_IMAGES, 8)]
        return list(generated([SMALL_SIZE] * self.amount(64, 4), self.scratch))

    def frames(self, count: int) -> list[Frame]:
        size = self.bundle.metadata.frame_size
        frames = [read_frame(path, size).frame for path in self.images[:count]]
        return [frames[index % len(frames)] for index in range(count)]

    @cached_property
    def choices(self) -> list[Choice]:
        """The back ends that are installed for the device, the fastest first."""
        choices = auto_choices([self.device])
        if choices[0].name == "tensorrt":
            from trt_skin.backends.cuda.device import Gpu
            from trt_skin.backends.cuda.library import load_library

            try:
                load_library().require_support(Gpu.at(0).architecture)
            except TrtSkinError as error:
                self.skip(f"tensorrt: {error}")
                return choices[1:]
        return choices

    def decoders(self) -> list[bool]:
        """The values of `device_decode` that can be tried here."""
        if self.rehearse or not presence.installed("nvidia.nvimgcodec"):
            self.skip("decoding on the GPU: it needs a GPU and the 'nvjpeg' extra")
            return [False]
        return [False, True]

    def has_torch(self, what: str) -> bool:
        """Whether `what`, which needs the 'train' extra, can run. If not, it is skipped."""
        if missing := [name for name in ("torch", "timm") if not presence.installed(name)]:
            self.skip(f"{what}: it needs {', '.join(missing)}")
        return not missing

    def load(self, backend: str, **options: Any) -> Model:
        return trt_skin.load(self.bundle.folder, backend=backend, device=self.device, **options)

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        self.save()

    def skip(self, what_and_why: str) -> None:
        self.skipped.append(what_and_why)
        self.save()

    def save(self) -> None:
        write_atomically(
            self.out, json.dumps({"rows": self.rows, "skipped": self.skipped}).encode()
        )

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure in the block fails the part, but lets the rest of it run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failed = True
            self.add(what=what, error=f"{type(error).__name__}: {error}"[:300])


def part(measure: Callable[[Job], None]) -> click.Command:
    """Make `measure` a command that writes its rows to a JSON file as they come."""

    @click.command(measure.__name__, help=measure.__doc__)
    @click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
    @click.option("--model", help="A bundle's folder.  [default: the shipped one]")
    @click.option("--images", type=click.Path(path_type=Path), help="A folder of JPEG files.")
    @click.option("--rehearse", is_flag=True, help="Run on the CPU, at small sizes.")
    def command(out: Path, model: str | None, images: Path | None, rehearse: bool) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                if (bundle := Bundle.open(model)).metadata.host_steps:
                    raise TrtSkinError(f"{model} has host-side steps: time it with trt-skin bench")
                measure(job := Job(out, bundle, images, rehearse, Path(scratch)))
            except TrtSkinError as error:
                raise click.ClickException(str(error)) from error
        raise SystemExit(int(job.failed))

    return command
