"""`make gpu-check` without make, as on Windows: `python benchmarks/gpu_check.py --help`."""

from trt_skin_benchmarks.gpu.check import main

if __name__ == "__main__":
    raise SystemExit(main())
