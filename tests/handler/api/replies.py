"""Takes a body through its dialect in this process, with a model that writes what the test says."""

from types import SimpleNamespace

import msgspec

from mainstay.engine.protocol.messages import Token
from mainstay.handler.api.routes import invocation_dialects
from mainstay.handler.generation.choice import Choice, Timestamps, measure
from mainstay.handler.input.validation import validate
from mainstay.handler.output.processor import OutputProcessor
from tests.handler.input_pipeline import CAPACITY


def reply_and_events(pipeline, body, *answers, dialect=None):
    """Return the unstreamed reply and the stream's events. An answer is a text or ids, and its last token is the limit.

    The nth token of an answer has the logprob -n. With no `dialect`, the body chooses one.
    """
    results = [_run(pipeline, body, answers, stream, dialect) for stream in (False, True)]
    return msgspec.json.decode(msgspec.json.encode(results))


def _run(pipeline, body, answers, stream, dialect_class):
    context = SimpleNamespace(state=pipeline, capacity=CAPACITY, should_abort=lambda: False, stopped=False)
    vars(context).update(key=1, model="any", headers={}, timings=lambda: measure(context.choices, Timestamps(0), 0))
    dialect_class = dialect_class or next(each for each in invocation_dialects() if each.recognizes(context, body))
    dialect = dialect_class(context, body | {"stream": stream})
    valid = validate(dialect.requests(), pipeline.tokenizer, CAPACITY, pipeline.settings, context.should_abort)
    tracked = SimpleNamespace(submit=SimpleNamespace(key=1), started=None, resumes=0, recomputed_tokens=0)
    context.choices = [
        Choice(index, request, OutputProcessor(request, pipeline.tokenizer, "never"), tracked)
        for index, request in enumerate(valid)
    ]
    events = []
    for choice, answer in zip(context.choices, answers, strict=True):
        ids = pipeline.tokenizer.encode(answer, add_special_tokens=False) if isinstance(answer, str) else answer
        for position, id in enumerate(ids):
            output = choice.processor.add(Token(0, position, id, float(-position), last=position == len(ids) - 1))
            for event in dialect.events(choice, output) if stream else []:
                events.append(msgspec.Raw(dialect.frame(event).partition(b"data: ")[2]))
            if output.finish_reason:
                break
    return events if stream else dialect.reply()
