from trt_skin_benchmarks.report import Table as Table
