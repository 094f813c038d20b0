"""The `trt-skin` command. A subcommand is imported only when it is called."""

import os
import sys
from importlib import import_module
from typing import Any

import click

from trt_skin.errors import TrtSkinError

_OWN = {
    "infer": "trt_skin.cli.infer",
    "serve": "trt_skin.cli.serve",
    "samples": "trt_skin.cli.samples",
    "doctor": "trt_skin.cli.doctor",
}

# Kept here so that --help imports no command.
_SUMMARIES = {
    "infer": "Outline and classify lesions in images, videos and streams.",
    "serve": "Answer over HTTP, with a page to drop images on.",
    "samples": "Draw a few synthetic lesions to try the other commands on.",
    "doctor": "Say what is installed, what will be used and what is missing.",
    "build": "Build a TensorRT engine.",
    "bench": "Measure latency and throughput, and write a report.",
    "evaluate": "Score a model on labelled images.",
    "train": "Train the segmenter or the classifier.",
    "export": "Turn checkpoints into a model bundle.",
    "refit": "Fit a bundle's classifier head to your own labels.",
    "reproduce": "Measure the two papers' methods on your copy of their data.",
}


class _Failure(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines()))


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        from trt_skin.system import registered

        return [*_OWN, *sorted(registered("commands").names)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _OWN:
            return getattr(import_module(_OWN[cmd_name]), cmd_name)
        from trt_skin.system import load_plugin

        if cmd_name not in (names := self.list_commands(ctx)):
            raise _Failure(f"there is no command {cmd_name!r}: choose from {', '.join(names)}")
        return load_plugin("commands", cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            names = self.list_commands(ctx)
            formatter.write_dl([(name, _SUMMARIES.get(name, "")) for name in names])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TrtSkinError as error:
            raise _Failure(str(error)) from error
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            command = (error.ctx or ctx).command_path
            raise _Failure(f"{error.format_message()} See '{command} --help'.") from error
        except BrokenPipeError:
            # The reader has what it wanted. Keep Python from flushing into the pipe at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except OSError as error:
            if error.errno is None:
                raise
            name = error.filename2 or error.filename  # a failed rename names its target second
            raise _Failure(
                f"{f'{name}: ' if name else ''}{error.strerror}: check the path, its permissions, "
                "the free space, and that no other program has it open"
            ) from error
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: trt-skin infer photos/ -o out",
)
@click.version_option(package_name="trt-skin")
def main() -> None:
    """Outline and classify skin lesions in dermoscopy images. For research, not for diagnosis."""
