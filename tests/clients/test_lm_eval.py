"""lm-evaluation-harness scores and generates through the server alone, and gets what transformers does."""

import json
import re

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from bench.server import MODEL
from tests.clients.conftest import in_mainstay_s_venv

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Iceland": "Reykjavík", "Peru": "Lima"}
DOCUMENTS = [
    {"question": f"The capital of {country} is", "choices": [city, "Oslo"], "city": city, "text": f"{city} is a city 🏙"}
    for country, city in CAPITALS.items()
]
STOPS = [".", ",", "\n", ";", "?"]
TOKENS = 8
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "city",
        "generation_kwargs": {"until": STOPS, "max_gen_toks": TOKENS},
    },
}


@pytest.fixture(scope="module")
def evaluate(server, tmp_path_factory):
    """Runs a task, and returns its metrics and the model's responses to each document."""
    folder = tmp_path_factory.mktemp("tasks")
    data = folder / "capitals.jsonl"
    data.write_text("\n".join(map(json.dumps, DOCUMENTS)))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        config = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"} | task
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    tasks = TaskManager(include_path=folder, include_defaults=False)

    def run(task, model="local-completions", path="/v1/completions", **options):
        arguments = {"model": MODEL, "base_url": server.url + path, "max_retries": 1}
        results = lm_eval.simple_evaluate(model, arguments, [task], task_manager=tasks, bootstrap_iters=0, **options)
        samples = sorted(results["samples"][task], key=lambda sample: sample["doc_id"])
        return results["results"][task], [response for sample in samples for [response] in sample["resps"]]

    return run


@pytest.fixture(scope="module")
def reference():
    asked = {
        "pairs": [(each["question"], f" {choice}") for each in DOCUMENTS for choice in each["choices"]],
        "texts": [each["text"] for each in DOCUMENTS],
        "prompts": [each["question"] for each in DOCUMENTS],
        "chats": [[{"role": "user", "content": each["question"]}] for each in DOCUMENTS],
        "tokens": TOKENS,
    }
    return json.loads(in_mainstay_s_venv("tests.clients.reference", json.dumps(asked)))


def up_to_a_stop(texts):
    return [re.split("|".join(map(re.escape, STOPS)), text)[0] for text in texts]


def test_multiple_choice_in_a_batch_of_eight(evaluate, reference):
    metrics, responses = evaluate("choose", batch_size=8)
    scores = reference["pairs"]
    assert [score for score, _ in responses] == pytest.approx(scores, abs=2e-3)
    right = [first > second for first, second in zip(scores[::2], scores[1::2], strict=True)]
    assert metrics["acc,none"] == sum(right) / len(right) > 0.5


def test_perplexity(evaluate, reference):
    assert evaluate("perplexity")[1] == pytest.approx(reference["texts"], abs=2e-3)


def test_generation_with_more_than_four_stop_strings(evaluate, reference):
    assert evaluate("write", batch_size=4)[1] == up_to_a_stop(reference["prompts"])


def test_generation_through_chat(evaluate, reference):
    _, responses = evaluate("write", "local-chat-completions", "/v1/chat/completions", apply_chat_template=True)
    assert responses == up_to_a_stop(reference["chats"])
