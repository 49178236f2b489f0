"""The formats in which models write their reasoning: a block at the start of the turn."""

from dataclasses import dataclass, replace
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
    always_tagged: bool = False  # it does so even where there is no block
    call_opening: str = ""  # a model may begin a call without closing the block, or the answer's tags
    closes_unopened: bool = False  # a model that does not reason writes the closing alone
    needs_field: bool = False  # its templates refuse an assistant's message that has no field for reasoning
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
        if (end if self.always_tagged else prompt).endswith(self.closing):
            return "ended"
        return "no" if end.endswith(self.closing) else "maybe"

    def read(self, cursor: Cursor, output: ParsedOutput, thinking: Thinking) -> Scan[bool]:
        """Read the block, and return whether a tagged answer may follow."""
        if thinking == "ended":
            yield from self._skip_gap(cursor)
        yield from cursor.skip_spaces()
        if (yield from cursor.accept(self.opening)):
            yield from cursor.skip_spaces()
            cursor.claim()
        elif thinking == "begun":
            output.add_holding_spaces("reasoning", cursor.claim().lstrip("\n"))
        elif not (self.closes_unopened and (yield from cursor.sees(self.closing))):
            return self.always_tagged
        while (yield from cursor.peek()) and not (yield from cursor.accept(self.closing)):
            if (yield from cursor.sees(self.call_opening)):
                break
            cursor.take_run(self.closing[0] + self.call_opening[:1])
            output.add_holding_spaces("reasoning", cursor.claim())
        output.release_spaces(keep=False)
        yield from self._skip_gap(cursor)
        return True

    def read_tagged_answer(self, cursor: Cursor, output: ParsedOutput) -> Scan[None]:
        """Read an answer that stands between `answer_tags`, if one comes next."""
        if not self.answer_tags:
            return
        opening, closing = self.answer_tags
        if opening and not (yield from cursor.accept(f"{opening}\n", opening)):
            return
        cursor.claim()
        while (yield from cursor.peek()) and not (yield from cursor.accept(f"\n{closing}", closing)):
            if self.call_opening and (yield from cursor.sees(f"\n{self.call_opening}", self.call_opening)):
                return
            cursor.take_run(f"\n{closing[0]}{self.call_opening[:1]}")
            output.add("content", cursor.claim())
        cursor.claim()

    def for_template(self, message: TemplateMessage) -> TemplateMessage:
        """Return a message with its reasoning where the template will render it."""
        if self.needs_field and message["role"] == "assistant":
            return {"reasoning_content": ""} | message
        if not (self.in_content and message["role"] == "assistant" and "reasoning" in message):
            return message
        rest = {key: value for key, value in message.items() if key not in ("reasoning", "reasoning_content")}
        return rest | {"content": f"{self.opening}{message['reasoning']}{self.closing}{message['content']}"}

    def _skip_gap(self, cursor: Cursor) -> Scan[None]:
        yield from cursor.accept(*self.gaps)
        cursor.claim()


def _between(name: str, opening: str, closing: str) -> ReasoningFormat:
    return ReasoningFormat(name=name, sign=closing, opening=opening, closing=closing, markers=(opening, closing))


THINK = _between("think", "<think>", "</think>")
APRIEL = ReasoningFormat(
    name="apriel",
    sign="[BEGIN FINAL RESPONSE]",
    opening="Here are my reasoning steps:",
    closing="[BEGIN FINAL RESPONSE]",
    markers=("[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"),
    answer_tags=("", "[END FINAL RESPONSE]"),
    call_opening="<tool_calls>",
)
HUNYUAN = replace(
    THINK,
    name="hunyuan",
    sign="<|extra_4|>",
    markers=(*THINK.markers, "<answer>", "</answer>"),
    answer_tags=("<answer>", "</answer>"),
    always_tagged=True,
    call_opening="<tool_calls>",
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
        APRIEL,
        HUNYUAN,
        _between("seed-oss", "<seed:think>", "</seed:think>"),
        replace(_between("apertus", "<|inner_prefix|>", "<|inner_suffix|>"), call_opening="<|tools_prefix|>"),
        replace(_between("hy3", "<think:opensource>", "</think:opensource>"), sign=":opensource"),
        replace(_between("k2-horizon", "<ifm|think>", "</ifm|think>"), sign="<ifm|think>", needs_field=True),
        replace(_between("minimax-m3", "<mm:think>", "</mm:think>"), closes_unopened=True),
        THINK,
    )
}
