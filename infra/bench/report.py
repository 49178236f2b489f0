"""A run's results in words: the table, and warnings about the figures."""

from mainstay.infra import console
from mainstay.infra.planning.spec import Json


def notes(result: Json) -> list[str]:
    """Return warnings of all that makes the figures mean less than they seem to."""
    errors = list(result["errors"].items())
    warnings = [f"{count} failed: {error}" for error, count in errors[:5]]
    if others := sum(count for _, count in errors[5:]):
        warnings.append(f"{others} failed in other ways, which --json lists")
    if result["refusals"]:
        warnings.append(f"the server was too busy to take a request {result['refusals']} times")
    if result["short"]:
        warnings.append(f"{result['short']} answers ended early, and only the tokens that came are counted")
    if result["uncounted"]:
        warnings.append(f"{result['uncounted']} answers had no count of their tokens, so each event is taken for one")
    if result["sent"] < (result["workload"]["clients"] or 0):
        warnings.append(f"only {result['sent']} requests were sent, so fewer ran at once")
    if result["own_cores"] > 0.7:
        warnings.append(f"this command used {result['own_cores']:.0%} of a core, so it may be the limit itself")
    return warnings


def table(results: dict[str, Json]) -> str:
    def spread(figures: Json | None, digits: int) -> str:
        return " / ".join(f"{figures[name]:.{digits}f}" for name in ("p50", "p90", "p99")) if figures else "-"

    rows = [
        ("", "", "Requests", "Output tokens", "First token, ms", "Between tokens, ms"),
        ("Load", "Completed", "a second", "a second", "p50 / p90 / p99", "p50 / p90 / p99"),
    ]
    for label, result in results.items():
        rates = f"{result['requests_per_s']:.2f}", f"{result['output_tokens_per_s']:.1f}"
        latencies = spread(result["first_token_ms"], 0), spread(result["between_tokens_ms"], 1)
        rows.append((label, f"{result['completed']} of {result['sent']}", *rates, *latencies))
    return console.table(rows)


def advice(found: Json) -> str:
    """Return the outcome of a search for the highest rate."""
    if found["rate"] is None:
        return f"No rate meets the target. At the lightest load, {found['limited_by']}."
    beyond = f"Above it, {found['limited_by']}." if found["limited_by"] else "No rate that was tried missed it."
    instances = "one instance" if found["instances"] == 1 else f"{found['instances']} instances"
    return (
        f"The highest rate that meets the target is {found['rate']:g} requests a second. {beyond}\n"
        f"At that rate {found['open_requests']:g} requests are open on {instances}. To leave room while another starts,"
        f" deploy with --target-concurrency {found['target_concurrency']:g}"
    )
