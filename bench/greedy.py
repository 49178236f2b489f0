"""Compares a server's greedy text with that of transformers, both in float32: `python -m bench.greedy MODEL ...`."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.server import Server

PROMPTS = [
    "The three primary colours are",
    "def fibonacci(n):\n",
    "In 1905 a clerk at the patent office in Bern published four papers. The first of them explained why light that"
    " falls on a metal frees electrons only if its frequency is high enough. The second",
]


def served_texts(model_id: str, tokens: int) -> list[str]:
    """Return the server's continuations. It gets the prompts together, and computes them in small chunks."""
    flags = ["--dtype", "float32", "--max-batch-prefill-tokens", "16", "--max-batch-total-tokens", "1024"]
    with Server("--model-id", model_id, *flags) as server, ThreadPoolExecutor() as threads:

        def generate(prompt: str) -> str:
            body = {"inputs": prompt, "parameters": {"max_new_tokens": tokens, "ignore_eos": True}}
            return str(server.call("/generate", body).json["generated_text"])

        return list(threads.map(generate, PROMPTS))


def reference_texts(model_id: str, tokens: int) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    net = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    texts = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        [ids] = net.generate(**inputs, do_sample=False, max_new_tokens=tokens, eos_token_id=None)
        texts.append(str(tokenizer.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True)))
    return texts


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.greedy", description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=24)
    arguments = parser.parse_args()
    for model_id in arguments.models:
        served = served_texts(model_id, arguments.tokens)
        expected = reference_texts(model_id, arguments.tokens)
        if served != expected:
            raise SystemExit(f"{model_id} differs:\n{served}\n{expected}")
        print(f"{model_id} gives transformers' text: {served}")


if __name__ == "__main__":
    main()
