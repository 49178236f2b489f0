"""A tiny vision model behind the handler's own validation, in this process."""

from itertools import count

import pytest
from msgspec import structs

from mainstay.engine.checkpoint import description, resolve
from mainstay.engine.checkpoint.source import ConfigOverrides, ModelSource
from mainstay.engine.models.transformers.fit import fit
from mainstay.engine.protocol.messages import Scope, Started, Token
from tests.engine.checkpoints import on_device, read, source
from tests.engine.fakes import run
from tests.engine.vision import tiny
from tests.handler.input_pipeline import InputPipeline

TOKENS = 5
_keys = count(1)


def describe(folder, model_impl="auto", **overrides):
    location = resolve.locate(ModelSource(str(folder)))
    return description.fetch_weights(
        location, description.read(location, None, model_impl, ConfigOverrides(**overrides))
    )


def pipeline_of(model, model_type):
    facts = {name: getattr(model.info, name) for name in ("image_placeholder", "image_family", "no_images_reason")}
    return InputPipeline(tiny.new_tokenizer(tiny.KINDS[model_type]), facts=facts)


class Served:
    def __init__(self, folder, model_type, model_impl="auto"):
        self.name = model_type
        self.folder = tiny.save(folder, model_type)
        described = describe(folder, model_impl)
        self.pipeline = pipeline_of(described, model_type)
        self.family = described.info.image_family
        self.config = described.model_config if described.model_config.is_native else fit(described.model_config, 1)
        self.model = on_device(read(self.config, source(folder)))
        self.reference = tiny.Reference(folder, model_type)

    def validate(self, parts, tokens=TOKENS, **fields):
        body = {"messages": tiny.messages(parts), "max_tokens": tokens, "temperature": 0, "logprobs": True}
        return self.pipeline.all(body | {"ignore_eos": True} | fields)

    def run(self, engine, prompts, tokens=TOKENS, **fields):
        """Each prompt's ids and events."""
        choices = [self.validate(parts, tokens, **fields)[0] for parts in prompts]
        results = run(engine, *map(to_submit, choices))
        return [(choice.prompt_ids, events) for choice, events in zip(choices, results, strict=True)]

    def check(self, engine, prompts, tokens=TOKENS):
        """Assert that the answers are transformers', and return how many tokens of each prompt were cached."""
        results = self.run(engine, prompts, tokens)
        for parts, (prompt_ids, events) in zip(prompts, results, strict=True):
            assert_answer(self.reference.answer(parts, tokens), prompt_ids, events)
        return [event.cached_tokens for _, events in results for event in events if isinstance(event, Started)]


def to_submit(choice, group=0):
    key = next(_keys)
    return structs.replace(choice.to_submit(key, 0.0, Scope(), group), ticket=key)


def logprobs(events):
    return [event.logprob for event in events if isinstance(event, Token)]


def assert_answer(expected, prompt_ids, events):
    assert prompt_ids == expected.prompt
    assert [event.id for event in events if isinstance(event, Token)] == expected.ids, events
    assert logprobs(events) == pytest.approx(expected.logprobs, abs=5e-4)
