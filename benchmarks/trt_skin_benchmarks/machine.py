from trt_skin_benchmarks.report import describe_machine as describe  # noqa: F401
