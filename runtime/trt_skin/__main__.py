"""`python -m trt_skin` is the `trt-skin` command."""

from trt_skin.cli import main

main(prog_name="trt-skin")
