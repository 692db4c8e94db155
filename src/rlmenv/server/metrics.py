"""What `/metrics` reports. No label takes its value from a client."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 30, 120, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.active = Gauge("rlmenv_sessions_active", "Sessions open now.", registry=registry)
        self.capacity = Gauge("rlmenv_sessions_max", "Sessions that may be open at once.", registry=registry)
        self.cached = Gauge("rlmenv_context_cache_bytes", "Size of the kept contexts.", registry=registry)
        self.opened = Counter("rlmenv_sessions_opened", "Sessions opened.", registry=registry)
        self.uploaded = Counter("rlmenv_uploaded_bytes", "Bytes of contexts uploaded.", registry=registry)
        self.errors = Counter("rlmenv_errors", "Error replies.", ["code"], registry=registry)
        self.finished = Counter("rlmenv_episodes_finished", "Steps that ended an episode.", registry=registry)
        seconds = Histogram("rlmenv_request_seconds", "Time to answer.", ["type"], registry=registry, buckets=_SECONDS)
        self.reset_seconds = seconds.labels("reset")
        self.step_seconds = seconds.labels("step")
