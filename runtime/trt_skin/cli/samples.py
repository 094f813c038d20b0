"""The `samples` command."""

from pathlib import Path

import click
import cv2

from trt_skin.errors import TrtSkinError
from trt_skin.files import write_atomically
from trt_skin.synthetic import draw


@click.command(epilog="Example: trt-skin samples samples && trt-skin infer samples -o out")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--count", default=6, show_default=True, type=click.IntRange(1), help="How many.")
def samples(folder: Path, count: int) -> None:
    """Draw a few synthetic lesions to try the other commands on."""
    for seed in range(count):
        pixels = cv2.cvtColor(draw(seed, 600, 450)[0], cv2.COLOR_RGB2BGR)
        content = cv2.imencode(".jpg", pixels)[1].tobytes()
        path = folder / f"synthetic_{seed:02}.jpg"
        if path.exists() and path.read_bytes() != content:
            raise TrtSkinError(f"{path} exists and is another picture: choose another folder")
        write_atomically(path, content)
    click.echo(f"Drew {count} synthetic images in {folder}", err=True)
