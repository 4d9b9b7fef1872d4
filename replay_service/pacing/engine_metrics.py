"""An engine's state under vLLM's metric names, which routers, autoscalers and dashboards read."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from replay_service.pacing.engine import Engine, Generation

_LABELS = ["model_name", "engine"]
_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [step * 10.0**power for power in range(7) for step in (1, 2, 5)]


class _Histogram:
    """It takes a whole step's equal values at once, which the library's own cannot."""

    def __init__(self, description: str, bounds: Sequence[float]) -> None:
        self.description, self._bounds = description, [round(bound, 6) for bound in bounds]
        self._counts, self.sum = [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.sum += value * times

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


class EngineMetrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.generated = self._prompt_tokens = self._cached_tokens = 0
        self._finished = {"stop": 0, "length": 0, "abort": 0}
        self.inter_token = _Histogram("From one token of a request to its next.", _SECONDS)
        self._first_token = _Histogram("From a request to its first token, reasoning included.", _SECONDS)
        self._queue_time = _Histogram("From a request to the start of its prefill.", _SECONDS)
        self._end_to_end = _Histogram("From a request to its last token.", _SECONDS)
        self._prompts = _Histogram("Tokens in a finished request's prompt.", _TOKENS)
        self._outputs = _Histogram("Tokens generated for a finished request.", _TOKENS)

    def note_first_token(self, generation: Generation, now: float) -> None:
        assert generation.admitted is not None
        self._first_token.observe(now - generation.arrived)
        self._queue_time.observe(generation.admitted - generation.arrived)
        self._prompt_tokens += generation.work.prompt
        self._cached_tokens += generation.cached

    def note_end(self, generation: Generation, reason: str, now: float) -> None:
        self._finished[reason] += 1
        if reason != "abort":
            self._end_to_end.observe(now - generation.arrived)
            self._prompts.observe(generation.work.prompt)
            self._outputs.observe(generation.generated)

    def collect(self) -> Iterator[Metric]:
        engine, labels = self._engine, [self._engine.spec.model_name, "0"]
        usage = min(1, 1 - engine.pool.free / engine.pool.size)
        for kind, name, description, value in (
            (GaugeMetricFamily, "num_requests_waiting", "Requests in the queue.", len(engine.waiting)),
            (GaugeMetricFamily, "num_requests_running", "Requests in the batch.", len(engine.running)),
            (GaugeMetricFamily, "kv_cache_usage_perc", "The share of the pool that running requests hold.", usage),
            (CounterMetricFamily, "prompt_tokens", "Tokens in prefilled prompts.", self._prompt_tokens),
            (CounterMetricFamily, "generation_tokens", "Tokens generated.", self.generated),
            (CounterMetricFamily, "prefix_cache_queries", "Tokens looked up in the cache.", self._prompt_tokens),
            (CounterMetricFamily, "prefix_cache_hits", "Tokens found in the cache.", self._cached_tokens),
            (CounterMetricFamily, "num_preemptions", "Requests sent back to the queue.", engine.preemptions),
        ):
            family = kind(f"vllm:{name}", description, labels=_LABELS)
            family.add_metric(labels, value)
            yield family
        ended = CounterMetricFamily("vllm:request_success", "Ended requests.", labels=[*_LABELS, "finished_reason"])
        for reason, count in self._finished.items():
            ended.add_metric([*labels, reason], count)
        yield ended
        for name, histogram in {
            "time_to_first_token_seconds": self._first_token,
            "inter_token_latency_seconds": self.inter_token,
            "e2e_request_latency_seconds": self._end_to_end,
            "request_queue_time_seconds": self._queue_time,
            "request_prompt_tokens": self._prompts,
            "request_generation_tokens": self._outputs,
        }.items():
            spread = HistogramMetricFamily(f"vllm:{name}", histogram.description, labels=_LABELS)
            spread.add_metric(labels, histogram.buckets(), histogram.sum)
            yield spread
