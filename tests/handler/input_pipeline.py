"""Takes a body through its dialect and validation in this process, to see the requests that the engine would get."""

from types import SimpleNamespace

import tokenizers
from msgspec import structs

from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.api.routes import invocation_dialects
from mainstay.handler.input.chat_template import ChatTemplate
from mainstay.handler.input.images.loader import ImageLoader
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.input.validation import validate

CAPACITY = Capacity("cpu", "cpu", "float32", "native", 32, 1024, 512, 32767, 32768)
SETTINGS = {
    "max_concurrent_requests": 128,
    "max_stop_sequences": 128,
    "max_top_n_tokens": 5,
    "max_best_of": 2,
    "max_client_batch_size": 1024,
    "disable_grammar_support": False,
    "default_max_new_tokens": None,
    "checkpoint_sampling": True,
    "single_tenant": False,
}


class InputPipeline:
    """Stands in for `WorkerState`. `tokenizer` is one of transformers', and `facts` are more fields of `ModelInfo`."""

    def __init__(self, tokenizer, sampling=None, facts=None, **settings):
        special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        ends = frozenset([tokenizer.eos_token_id])
        info = ModelInfo(None, None, len(tokenizer), ends, tokenizer.chat_template, special, sampling=sampling or {})
        info = structs.replace(info, **facts or {})
        self.tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), info)
        self.chat_template = ChatTemplate(info, "auto")
        self.images = ImageLoader()
        self.settings = SimpleNamespace(**SETTINGS | settings)

    def all(self, body, should_abort=lambda: False):
        context = SimpleNamespace(state=self, capacity=CAPACITY, should_abort=should_abort)
        dialect = next(dialect for dialect in invocation_dialects() if dialect.recognizes(context, body))
        with self.images.loaded(dialect(context, body).requests(), should_abort) as requests:
            return validate(requests, self.tokenizer, CAPACITY, self.settings, should_abort)

    def first(self, body):
        return self.all(body)[0]
