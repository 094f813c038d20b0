from trt_skin_benchmarks.trials import ratio as ratio
