"""What each quantization costs in perplexity, through the server: `python -m bench.perplexity --awq FOLDER`.

The text is the Python language reference (Python Software Foundation, PSF licence) as this Python ships it.
"""

import argparse
import math
import platform
from pydoc_data.topics import topics

from bench.report import report
from bench.server import MODEL, Server
from mainstay.engine.checkpoint.quantization_config import AT_LOAD

TOPICS = ("objects", "execmodel", "exceptions", "import", "function", "class", "comparisons", "calls")
TOKENS = 512


def perplexity(server: Server) -> tuple[float, int]:
    scores: list[float] = []
    for topic in TOPICS:
        ids = [token["id"] for token in server.call("/tokenize", {"inputs": " ".join(topics[topic].split())}).json]
        body = {"inputs": ids[:TOKENS], "parameters": {"max_new_tokens": 1, "decoder_input_details": True}}
        scores += [token["logprob"] for token in server.call("/generate", body).json["details"]["prefill"][1:]]
    return math.exp(-sum(scores) / len(scores)), len(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=MODEL)
    parser.add_argument("--awq", help="the same model, from `mainstay quantize` on some other text")
    parser.add_argument("--kv-cache", action="store_true", help="compare the KV cache's dtypes instead of the weights'")
    given = parser.parse_args()

    runs = {"original": [given.model_id]} | ({"awq": [given.awq, "--quantize", "awq"]} if given.awq else {})
    runs |= {method: [given.model_id, "--quantize", method] for method in AT_LOAD}
    if given.kv_cache:
        flags = [given.model_id, "--attention-backend", "gather", "--kv-cache-dtype"]
        runs = {dtype: [*flags, dtype] for dtype in ("auto", "fp8_e4m3fn", "fp8_e5m2")}
    varied = "kv_cache" if given.kv_cache else "weights"
    report(python=platform.python_version())
    for name, flags in runs.items():
        with Server("--dtype", "float32", "--max-batch-total-tokens", "2048", "--model-id", *flags) as server:
            found, tokens = perplexity(server)
        report(**{varied: name}, perplexity=round(found, 2), tokens=tokens)


if __name__ == "__main__":
    main()
