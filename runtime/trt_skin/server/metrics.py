"""What the server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "trt_skin_requests", "Images posted, by HTTP status", ["code"], registry=registry
        )
        self.seconds = Histogram(
            "trt_skin_request_seconds", "From an image's request to its answer", registry=registry
        )
        self.batch_size = Histogram(
            "trt_skin_batch_size",
            "Images in each run of the model",
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )
        self.held = Gauge(
            "trt_skin_queue_images", "Images accepted and not yet answered", registry=registry
        )
