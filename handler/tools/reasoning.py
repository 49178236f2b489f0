"""The formats in which models write their reasoning: a block at the start of the turn."""

from dataclasses import dataclass
from typing import Literal

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.history import TemplateMessage
from mainstay.handler.tools.output import ParsedOutput

# Whether the output has a reasoning block: never, if the model opens one, or one that the prompt has opened. After
# "ended", the prompt's last text is a closing, and the line break that follows it is the model's to write.
Thinking = Literal["no", "maybe", "begun", "ended"]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """The marks around a reasoning block."""

    name: str
    sign: str  # a text that the chat templates of this format have
    opening: str
    closing: str
    markers: tuple[str, ...]  # those that may be special tokens, which the parser must still see
    gaps: tuple[str, ...] = ("\n\n", "\n")  # one of these may follow the closing
    answer_tags: tuple[str, str] | None = None  # the answer that follows the block may stand between these
    in_content: bool = False  # its templates have no field for earlier reasoning

    def thinking_after(self, prompt: str, prefilled: str | None = None) -> Thinking:
        """Return where a prompt leaves reasoning. A template may open the block, or also close it to prevent any."""
        end = prompt.rstrip()
        if prefilled is not None:  # the caller has begun the assistant's turn
            before = end.removesuffix(prefilled.strip()).rstrip()
            is_opened = prefilled.lstrip().startswith(self.opening) or before.endswith(self.opening)
            return "begun" if is_opened and self.closing not in prefilled else "no"
        if end.endswith(self.opening):
            return "begun"
        if prompt.endswith(self.closing):
            return "ended"
        return "no" if end.endswith(self.closing) else "maybe"

    def read(self, cursor: Cursor, output: ParsedOutput, thinking: Thinking) -> Scan[bool]:
        """Read the block, and return whether there was one."""
        if thinking == "ended":
            yield from self._skip_gap(cursor)
        yield from cursor.skip_spaces()
        if (yield from cursor.accept(self.opening)):
            yield from cursor.skip_spaces()
            cursor.claim()
        elif thinking == "begun":
            output.add_holding_spaces("reasoning", cursor.claim().lstrip("\n"))
        else:
            return False
        while (yield from cursor.peek()) and not (yield from cursor.accept(self.closing)):
            cursor.take_run(self.closing[0])
            output.add_holding_spaces("reasoning", cursor.claim())
        output.release_spaces(keep=False)
        yield from self._skip_gap(cursor)
        return True

    def read_tagged_answer(self, cursor: Cursor, output: ParsedOutput) -> Scan[None]:
        """Read an answer that stands between `answer_tags`, if one comes next."""
        if not self.answer_tags or not (yield from cursor.accept(self.answer_tags[0])):
            return
        _, closing = self.answer_tags
        cursor.claim()
        while (yield from cursor.peek()) and not (yield from cursor.accept(closing)):
            cursor.take_run(closing[0])
            output.add("content", cursor.claim())
        cursor.claim()

    def for_template(self, message: TemplateMessage) -> TemplateMessage:
        """Return a message with its reasoning where the template will render it."""
        if not (self.in_content and message["role"] == "assistant" and "reasoning" in message):
            return message
        rest = {key: value for key, value in message.items() if key not in ("reasoning", "reasoning_content")}
        return rest | {"content": f"{self.opening}{message['reasoning']}{self.closing}{message['content']}"}

    def _skip_gap(self, cursor: Cursor) -> Scan[None]:
        yield from cursor.accept(*self.gaps)
        cursor.claim()


THINK = ReasoningFormat(
    name="think", sign="</think>", opening="<think>", closing="</think>", markers=("<think>", "</think>")
)

# In the order in which a template is searched for their signs.
REASONING_FORMATS = {
    format.name: format
    for format in (
        ReasoningFormat(
            name="gemma4",
            sign="<channel|>",
            opening="<|channel>thought",
            closing="<channel|>",
            markers=("<|channel>", "<channel|>"),
        ),
        ReasoningFormat(
            name="mistral",
            sign="[/THINK]",
            opening="[THINK]",
            closing="[/THINK]",
            markers=("[THINK]", "[/THINK]"),
            in_content=True,
        ),
        ReasoningFormat(
            name="granite-3.2",
            sign="Here is my thought process:",
            opening="Here is my thought process:",
            closing="Here is my response:",
            markers=(),
            gaps=("\n\n", "\n", " "),
        ),
        ReasoningFormat(
            name="granite-3.3",
            sign="<response></response>",
            opening=THINK.opening,
            closing=THINK.closing,
            markers=(*THINK.markers, "<response>", "</response>"),
            answer_tags=("<response>", "</response>"),
        ),
        THINK,
    )
}
