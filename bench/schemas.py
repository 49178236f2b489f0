"""Runs jsonschemabench's schemas and labelled instances through a request's grammar and the check of its answer.

    python -m bench.schemas FOLDER [--sample N]

FOLDER is `maskbench/data` of github.com/guidance-ai/jsonschemabench. Each schema is a `response_format`, and each
instance is an answer, written on one line and tokenized by the model's tokenizer. No model runs.
"""

import argparse
import json
import math
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import tokenizers
from huggingface_hub import hf_hub_download

from bench.server import MODEL
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import ConstraintMissed, Invalid
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.request_grammar import ANSWER, Grammar, request_grammar
from mainstay.handler.input.schemas.budget import Budget
from mainstay.handler.input.schemas.checking import first_miss
from mainstay.handler.input.schemas.schema import COMBINATORS, Keywords, Node, Schema
from mainstay.handler.input.structured_output import ResponseFormat, from_format
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.output.schema_check import check_output
from mainstay.handler.tools.output import Part

SYNTHETIC_SETS = ("Synthesized", "Handwritten")
# What can become of an instance.
STOP = "can end as stop"
REORDERED = "can end as stop only with its keys in the schema's order"
GRAMMAR = "refused by the grammar"
CHECK = "refused by the check"


def load_tokenizer() -> Tokenizer:
    backend = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    ends = frozenset(backend.encode("<|im_end|>").ids)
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


def in_schema_order(value: object, nodes: list[Node], schema: Schema) -> object:
    """Return a value with each object's keys in the order in which the subschemas that it fits name them."""
    if not isinstance(value, dict | list):
        return value
    parts = [part for node in nodes for part in _applying(node, value, schema)]
    if isinstance(value, list):
        rules = [[*part.get("prefixItems", ()), *[part.get("items", True)] * len(value)] for part in parts]
        return [in_schema_order(item, [each[index] for each in rules], schema) for index, item in enumerate(value)]
    named = [key for keyword in ("properties", "required") for part in parts for key in part.get(keyword, ())]

    def rules_for(key: str) -> Iterator[Node]:
        for part in parts:
            yield part.get("properties", {}).get(key, part.get("additionalProperties", True))
            yield from part.get("patternProperties", {}).values()

    keys = [key for key in dict.fromkeys([*named, *value]) if key in value]
    return {key: in_schema_order(value[key], list(rules_for(key)), schema) for key in keys}


def _applying(node: Node, value: object, schema: Schema) -> Iterator[Keywords]:
    if isinstance(node, bool):
        return
    for keyword, rule in node.items():
        if keyword == "properties":
            yield node
        elif keyword == "$ref":
            yield from _applying(schema.definitions[rule], value, schema)
        elif keyword in COMBINATORS:
            fitting = (each for each in rule if not first_miss(replace(schema, root=each), value, Budget(math.inf)))
            for option in rule if keyword == "allOf" else islice(fitting, 1):
                yield from _applying(option, value, schema)
    if "properties" not in node:
        yield node


def outcome(grammar: Grammar, instance: object) -> str:
    text = json.dumps(instance, ensure_ascii=False)
    is_valid = passes_check(grammar, text)
    if grammar.accepts(text):
        return STOP if is_valid else CHECK
    if is_valid:
        schema = grammar.schemas[ANSWER]
        if grammar.accepts(json.dumps(in_schema_order(instance, [schema.root], schema), ensure_ascii=False)):
            return REORDERED
    return GRAMMAR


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
            if verbose and test["valid"] != (result in (STOP, REORDERED)):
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
        for result in (STOP, REORDERED, GRAMMAR, CHECK):
            print(f"{outcomes[is_valid, result]:6} {label} instances: {result}")
    return 1 if outcomes[False, STOP] or outcomes[False, REORDERED] else 0


if __name__ == "__main__":
    sys.exit(main())
