"""Keeps each process's counters and histograms in a file of its own, and sums the files for a scrape.

The library's multiprocess mode does the same, but only in a folder, and with new files for every replacement.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from prometheus_client import values
from prometheus_client.core import Metric
from prometheus_client.mmap_dict import MmapedDict
from prometheus_client.registry import Collector


def count_in(path: Path) -> None:
    """Keep this process's metrics in a file, going on from its predecessor's. Call it before making any metric."""
    stored = MmapedDict(str(path))  # type: ignore[no-untyped-call]
    lock = threading.Lock()

    class Value:
        def __init__(
            self,
            kind: str,
            family: str,
            name: str,
            labels: Sequence[str],
            label_values: Sequence[str],
            description: str,
        ) -> None:
            self._key = json.dumps([kind, family, description, name, dict(zip(labels, label_values, strict=True))])
            with lock:
                self._value, _ = stored.read_value(self._key)  # type: ignore[no-untyped-call]

        def inc(self, amount: float) -> None:
            with lock:
                self._value += amount
                stored.write_value(self._key, self._value, 0.0)  # type: ignore[no-untyped-call]

    values.ValueClass = Value


class FileCollector(Collector):
    """Sums the metrics in several processes' files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths

    def collect(self) -> Iterator[Metric]:
        totals: dict[str, float] = defaultdict(float)
        for path in self._paths:
            for key, value, _, _ in MmapedDict.read_all_values_from_file(str(path)):  # type: ignore[no-untyped-call]
                totals[key] += value
        families: dict[str, Metric] = {}
        cumulative: dict[tuple[str, ...], float] = defaultdict(float)  # by series; its buckets come smallest first
        for key, value in totals.items():
            kind, family, description, name, labels = json.loads(key)
            if family not in families:
                families[family] = Metric(family, description, kind)
            metric = families[family]
            if "le" not in labels:
                metric.add_sample(name, labels, value)
                continue
            others = {label: text for label, text in labels.items() if label != "le"}
            series = (family, *others.values())
            cumulative[series] += value
            metric.add_sample(name, dict(sorted(labels.items())), cumulative[series])
            if labels["le"] == "+Inf":
                metric.add_sample(f"{family}_count", others, cumulative[series])
        yield from families.values()
