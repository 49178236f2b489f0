"""What the tests of Responses and Messages share: texts for the `thinker` to write, and the request of a body."""

from types import SimpleNamespace

from tests.handler.input.images.test_prompts import COLOURS, PLACEHOLDER, TEMPLATE, tokenizer_with
from tests.handler.input_pipeline import CAPACITY, InputPipeline

END = "<|im_end|>"
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def request_of(pipeline, dialect, body):
    context = SimpleNamespace(state=pipeline, capacity=CAPACITY, should_abort=lambda: False)
    [request] = dialect(context, body).requests()
    return request


def chat_prompt(pipeline, messages, **more):
    return pipeline.first({"messages": messages} | more).params.prompt


def colours_seen(dialect, body):
    """Return the colours of the images that a model which sees is given, in the order of their placeholders."""
    pipeline = InputPipeline(tokenizer_with(TEMPLATE), facts={"image_placeholder": PLACEHOLDER})
    with pipeline.images.loaded([request_of(pipeline, dialect, body)], lambda: False) as [loaded]:
        assert loaded.prompt.count(PLACEHOLDER) == len(loaded.images)
        return [COLOURS[image.getpixel((0, 0))] for image in loaded.images]
