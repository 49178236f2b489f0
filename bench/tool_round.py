"""Each agent framework's tool round on a real model, plain and streamed. It needs the clients' venv: `make tool-round`.

The frameworks have their default settings, so the model samples, and a small one may fail a round by chance.
"""

import argparse
import asyncio
import os
import time

from bench import frameworks, loopback
from bench.report import report
from bench.server import Server

ROUNDS = frameworks.ROUNDS | frameworks.STRUCTURED_ROUNDS


async def run_round(name: str, stream: bool, seconds: float) -> bool:
    """Run and report one round. It passes if the tool ran for the right city, and the answer has its figure."""
    frameworks.cities_asked.clear()
    began = time.monotonic()
    answer = error = ""
    try:
        answer = await asyncio.wait_for(ROUNDS[name](stream), seconds)
    except Exception as caught:  # each framework has errors of its own
        error = repr(caught)
    cities = frameworks.cities_asked
    passed = any("Brest" in city for city in cities) and str(frameworks.DEGREES) in answer
    took = round(time.monotonic() - began, 1)
    report(round=name, stream=stream, passed=passed, cities=cities, answer=answer, error=error, seconds=took)
    return passed


async def run_rounds(names: list[str], seconds: float) -> list[bool]:
    return [await run_round(name, stream, seconds) for name in names for stream in (False, True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", nargs="+", choices=ROUNDS, default=list(ROUNDS), metavar="NAME")
    parser.add_argument("--seconds", type=float, default=300, help="the most for a framework that keeps calling")
    given = parser.parse_args()
    loopback.confine()
    with Server("--model-id", given.model_id, "--default-max-new-tokens", "256", command=loopback.MAINSTAY) as server:
        os.environ.update(frameworks.base_urls(server.url))
        passed = asyncio.run(run_rounds(given.rounds, given.seconds))
    report(passed=sum(passed), rounds=len(passed))
    if loopback.strays:
        raise SystemExit(f"a framework tried to reach {loopback.strays[0]}")
    if not all(passed):
        raise SystemExit("some rounds failed")


if __name__ == "__main__":
    main()
