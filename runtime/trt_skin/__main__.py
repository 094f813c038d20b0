"""`python -m trt_skin` is the `trt-skin` command."""

from trt_skin.cli.main import main

main(prog_name="trt-skin")
