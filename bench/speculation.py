"""Speculation's gain on an editing task, and its cost where guesses miss: `python -m bench.speculation`."""

import argparse
import time
from statistics import median

from bench.report import report
from bench.server import Json, Server

CODE = '''\
def reorder(stock, sales, lead_days=7):
    """Return how many of each item to order."""
    orders = {}
    for item, on_hand in stock.items():
        daily = sum(sales.get(item, [])) / 30
        needed = daily * lead_days - on_hand
        if needed > 0:
            orders[item] = round(needed)
    return orders


def total_value(stock, prices):
    """Return what the stock is worth."""
    value = 0
    for item, on_hand in stock.items():
        value += on_hand * prices[item]
    return value
'''
TASKS: dict[str, Json] = {
    "edit": {
        "content": f"```python\n{CODE}```\n\nRewrite this code, replacing every `on_hand` with `count`.",
        "temperature": 0,
    },
    "story": {"content": "Write a story about a lighthouse keeper's last night at work.", "temperature": 1},
}


def answer(server: Server, content: str, temperature: float) -> tuple[str, float]:
    body = {
        "messages": [{"role": "user", "content": content}],
        "temperature": temperature,
        "seed": 1,
        "max_tokens": 160,
    }
    began = time.monotonic()
    reply = server.call("/v1/chat/completions", body).json
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"] / (time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.speculation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--speculate", default="8")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    # No prefix is kept, so every round pays for its prompt. The two take turns, so that a slow spell hits both.
    flags = ["--model-id", given.model, "--prefix-caching", "false"]
    with Server(*flags) as plain, Server(*flags, "--speculate", given.speculate) as guessing:
        for name, task in TASKS.items():
            rounds = [(answer(plain, **task), answer(guessing, **task)) for _ in range(given.rounds)]
            texts = {text for both in rounds for text, _ in both}
            if len(texts) > 1:
                raise SystemExit(f"the answers to {name} differ: {texts}")
            text = texts.pop()
            # Code that is only copied is easier to guess than code that is edited.
            if name == "edit" and "value += count * prices[item]" not in text:
                raise SystemExit(f"{given.model} did not make the edit: {text}")
            report(
                task=name,
                plain_tokens_per_s=round(median(rate for (_, rate), _ in rounds), 1),
                ratio=round(median(ours / theirs for (_, theirs), (_, ours) in rounds), 3),
                text=text,
            )


if __name__ == "__main__":
    main()
