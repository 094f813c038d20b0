"""The `trt-skin` command and its subcommands."""
