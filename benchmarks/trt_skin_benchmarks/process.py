from trt_skin_benchmarks.ours import COMMAND as COMMAND
