"""A whole dialect: a raw prompt in, JSON Lines out. It keeps the default error bodies."""

from msgspec import Struct

from mainstay.handler.api.base import Dialect, Reply
from mainstay.handler.api.body import convert
from mainstay.handler.api.routes import GenerationRoute
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.protocol.json_lines import one_line_json


class LinesBody(Struct):
    """The request."""

    text: str
    limit: int
    stream: bool = False


class Line(Reply):
    """The unstreamed reply, or one token of a stream."""

    output: str


class JsonLines(Dialect):
    """Answers `/lines`."""

    prompt_key = "text"
    body_type = LinesBody
    reply_type = Line
    event_types = (Line,)
    stream_content_type = "application/jsonlines"
    end_of_stream = b'{"done":true}\n'
    refuses_inside_stream = True
    span_name = "lines"

    def requests(self):
        body = convert(self.body, LinesBody)
        return [GenerateRequest(prompt=body.text, prompt_field="text", max_new_tokens=body.limit, limit_field="limit")]

    def reply(self):
        return Line(self.context.choices[0].processor.text)

    def events(self, choice, output):
        return [Line(output.text)]

    def frame(self, event):
        return one_line_json(event) + b"\n"


ROUTES = [GenerationRoute("/lines", "Generate, a line a token", JsonLines)]
