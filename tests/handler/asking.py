"""Takes a body through its dialect and validation in this process, to see the jobs that the engine would get."""

from types import SimpleNamespace

from msgspec import structs
from tokenizers import Tokenizer

from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.api.openai.chat import Chat
from mainstay.handler.api.openai.completion import Completion
from mainstay.handler.api.tgi import Compatible
from mainstay.handler.input.chat_template import Template
from mainstay.handler.input.tokenizer import Vocabulary
from mainstay.handler.input.validation import validate

CAPACITY = Capacity("cpu", "cpu", "float32", "native", 32, 1024, 512, 32767, 32768)
SETTINGS = {
    "max_concurrent_requests": 128,
    "max_stop_sequences": 4,
    "max_top_n_tokens": 5,
    "max_best_of": 2,
    "max_client_batch_size": 4,
    "disable_grammar_support": False,
    "default_max_new_tokens": None,
    "checkpoint_sampling": True,
    "single_tenant": False,
}


class Desk:
    """`tokenizer` is one of transformers', and `facts` are more fields of the model's card."""

    def __init__(self, tokenizer, sampling=None, facts=None, **settings):
        special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        ends = frozenset([tokenizer.eos_token_id])
        card = ModelInfo(None, None, len(tokenizer), ends, tokenizer.chat_template, special, sampling=sampling or {})
        card = structs.replace(card, **facts or {})
        self.vocabulary = Vocabulary(Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), card)
        self.template = Template(card, "auto")
        self.settings = SimpleNamespace(**SETTINGS | settings)

    def jobs(self, body, has_left=lambda: False):
        kind = Compatible if "inputs" in body else Chat if "messages" in body else Completion
        asks = kind(SimpleNamespace(service=self, capacity=CAPACITY, has_left=has_left), body).asks()
        return validate(asks, self.vocabulary, CAPACITY, self.settings, has_left)

    def job(self, body):
        return self.jobs(body)[0]
