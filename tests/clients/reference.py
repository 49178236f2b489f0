"""transformers' scores and greedy answers, as JSON: `python -m tests.clients.reference JSON`, in Mainstay's venv."""

import json
import sys

from transformers import AutoTokenizer

from bench.server import MODEL
from tests.engine.checkpoints import Oracle


def main(pairs, texts, prompts, chats, tokens):
    tokenizer, oracle = AutoTokenizer.from_pretrained(MODEL), Oracle(MODEL)

    def score(context_ids, ids):
        return sum(oracle.scores(ids)[len(context_ids) - 1 :])

    def answer(ids):
        return tokenizer.decode(
            oracle.greedy(ids, tokens, eos_token_id=tokenizer.eos_token_id), skip_special_tokens=True
        )

    bos = [tokenizer.bos_token_id]
    return {
        "pairs": [score(tokenizer.encode(context), tokenizer.encode(context + rest)) for context, rest in pairs],
        "texts": [score(bos, bos + tokenizer.encode(text)) for text in texts],
        "prompts": [answer(tokenizer.encode(prompt)) for prompt in prompts],
        "chats": [
            answer(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]) for chat in chats
        ],
    }


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
