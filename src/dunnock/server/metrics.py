"""What the server counts, for Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)


class Metrics:
    def __init__(self, open_requests: Callable[[], int], running: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "dunnock_requests",
            "Requests for text, by how they ended. 499 is a client that left.",
            ["route", "status"],
            registry=registry,
        )
        self.prompt_tokens = Counter(
            "dunnock_prompt_tokens", "Tokens in the prompts that were accepted.", registry=registry
        )
        self.completion_tokens = Counter(
            "dunnock_completion_tokens", "New tokens in answers.", registry=registry
        )
        self.seconds = Histogram(
            "dunnock_request_seconds",
            "From a request to the end of its answer, if it succeeded.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token_seconds = Histogram(
            "dunnock_first_token_seconds",
            "From a streamed request to its first text.",
            buckets=_SECONDS,
            registry=registry,
        )
        for name, meaning, read in (
            ("dunnock_open_requests", "Requests that hold a place.", open_requests),
            ("dunnock_running_prompts", "Prompts in the running batch.", running),
        ):
            Gauge(name, meaning, registry=registry).set_function(read)
