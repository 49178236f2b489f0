"""Benchmarks print their figures as JSON lines."""

import json


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)
