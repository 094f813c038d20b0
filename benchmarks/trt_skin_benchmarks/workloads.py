from trt_skin_benchmarks.trials import workloads as workloads
