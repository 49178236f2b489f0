"""Runs jsonschemabench's schemas and labelled instances through a request's grammar and the check of its answer.

    python -m bench.schemas FOLDER [--sample N]

FOLDER is `maskbench/data` of github.com/guidance-ai/jsonschemabench. Each schema is a `response_format`, and each
instance is an answer, written on one line and tokenized by the model's tokenizer. No model runs.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import tokenizers
from huggingface_hub import hf_hub_download

from bench.server import MODEL
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import ConstraintMissed, Invalid
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.request_grammar import Grammar, request_grammar
from mainstay.handler.input.structured_output import ResponseFormat, from_format
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.output.schema_check import check_output
from mainstay.handler.tools.output import Part

SYNTHETIC_SETS = ("Synthesized", "Handwritten")
# What can become of an instance.
STOP = "can end as stop"
GRAMMAR = "refused by the grammar"
CHECK = "refused by the check"


def load_tokenizer() -> Tokenizer:
    backend = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    ends = frozenset([backend.token_to_id("<|im_end|>")])
    return Tokenizer(backend, ModelInfo(None, None, backend.get_vocab_size(), ends, None, {}))


def grammar_of(schema: Any, tokenizer: Tokenizer) -> Grammar:
    """Return the grammar that a request with this schema gets, or raise its refusal."""
    [constraint] = from_format("response_format", ResponseFormat("json", json.dumps(schema)))
    request = GenerateRequest(prompt="", prompt_field="prompt", constraint=constraint)
    grammar = request_grammar(request, tokenizer, is_disabled=False, should_abort=lambda: False)
    assert grammar
    return grammar


def passes_check(grammar: Grammar, text: str) -> bool:
    try:
        check_output(grammar.schemas, [Part("content", text)], should_abort=lambda: False)
    except ConstraintMissed:
        return False
    return True


def outcome(grammar: Grammar, instance: object) -> str:
    text = json.dumps(instance, ensure_ascii=False)
    if not grammar.accepts(text):
        return GRAMMAR
    return STOP if passes_check(grammar, text) else CHECK


def run(paths: list[Path], verbose: bool) -> tuple[Counter[str], Counter[tuple[bool, str]]]:
    """Return the causes of refused schemas, and the outcomes of the others' instances by their labels."""
    tokenizer = load_tokenizer()
    refusals: Counter[str] = Counter()
    outcomes: Counter[tuple[bool, str]] = Counter()
    for path in paths:
        case = json.loads(path.read_bytes())
        try:
            grammar = grammar_of(case["schema"], tokenizer)
        except Invalid as error:
            cause = str(error).rpartition("`response_format`")[2].lstrip(", ")
            refusals[re.split(r"[.:(]", cause)[0].strip()] += 1
            if verbose:
                print(path.name, "refused:", cause[:300])
            continue
        for index, test in enumerate(case.get("tests", ())):
            result = outcome(grammar, test["data"])
            outcomes[test["valid"], result] += 1
            if verbose and test["valid"] != (result == STOP):
                print(path.name, index, "valid" if test["valid"] else "invalid", result)
    return refusals, outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="run only this many schemas")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--verbose", action="store_true", help="name each refused schema and misjudged instance")
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.folder.glob("*.json") if not path.name.startswith(SYNTHETIC_SETS))
    if not paths:
        parser.error(f"{arguments.folder} has no JSON files")
    if arguments.sample:
        paths = random.Random(arguments.seed).sample(paths, min(arguments.sample, len(paths)))

    refusals, outcomes = run(paths, arguments.verbose)
    accepted = len(paths) - refusals.total()
    print(f"{accepted} of {len(paths)} schemas are accepted ({accepted / len(paths):.2%})")
    for cause, count in refusals.most_common():
        print(f"{count:6} refused: {cause}")
    for is_valid, label in ((True, "valid"), (False, "invalid")):
        for result in (STOP, GRAMMAR, CHECK):
            print(f"{outcomes[is_valid, result]:6} {label} instances: {result}")
    return 1 if outcomes[False, STOP] else 0


if __name__ == "__main__":
    sys.exit(main())
