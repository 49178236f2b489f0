"""Stand-ins for the model families: how each writes a turn, and a small template with its markers and its habits.

All is written apart from the layouts that the product has.
"""

import json
import re
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

DSML = "\uff5cDSML\uff5c"
CALLS, END_CALLS, CALL, END_CALL, SEP = (
    "<\uff5c" + "\u2581".join(words.split()) + "\uff5c>"
    for words in ("tool calls begin", "tool calls end", "tool call begin", "tool call end", "tool sep")
)
EOS = "<eos>"
_TYPES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def byte_tokenizer(markers, special=True):
    """A token a byte, then `EOS` as 256, then the markers."""
    vocabulary = {byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([EOS])
    backend.add_tokens([AddedToken(each, special=special) for each in markers])
    return backend


def gemma_literal(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, list):
        return f"[{','.join(map(gemma_literal, value))}]"
    if isinstance(value, dict):
        items = (f"{key if key.isidentifier() else gemma_literal(key)}:{gemma_literal(value[key])}" for key in value)
        return "{" + ",".join(items) + "}"
    return json.dumps(value)


def write(format, calls, **dumping):
    """Return calls as the models of a format write them."""

    def each(layout, between="", parameter="", key="arguments"):
        texts = []
        for number, (name, arguments) in enumerate(calls):
            tags = (
                parameter.format(key=key, value=value, string="true", type="string")
                if isinstance(value, str)
                else parameter.format(key=key, value=json.dumps(value), string="false", type=_TYPES[type(value)])
                for key, value in arguments.items()
            )
            forms = {
                "json": json.dumps(arguments, **dumping),
                "object": json.dumps({"name": name, key: arguments}, **dumping),
                "tags": "".join(tags),
                "gemma": gemma_literal(arguments),
                "python": ", ".join(f"{key}={value!r}" for key, value in arguments.items()),
            }
            texts.append(layout.format(name=name, number=number, **forms))
        return between.join(texts)

    def dsml(section):
        parameter = f'<{DSML}parameter name="{{key}}" string="{{string}}">{{value}}</{DSML}parameter>\n'
        invokes = each(f'<{DSML}invoke name="{{name}}">\n{{tags}}</{DSML}invoke>\n', "", parameter)
        return f"<{DSML}{section}>\n{invokes}</{DSML}{section}>"

    def arg_tags(spelling, after_name=""):
        parameter = "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
        layout = "<tool_call>{name}" + after_name + "\n{tags}</tool_call>\n"
        layout, parameter, opening, closing = (
            re.sub(r"(</?)(\w+)>", lambda tag: tag[1] + spelling % tag[2] + ">", text)
            for text in (layout, parameter, "<tool_calls>\n", "</tool_calls>")
        )
        return opening + each(layout, "", parameter) + closing

    action = '    {{"tool_call_id": "{number}", "tool_name": "{name}", "parameters": {json}}}'
    actions = "<|START_ACTION|>[\n" + each(action, ",\n") + "\n]<|END_ACTION|>"
    k3_calls = each(
        '<|open|>call tool="{name}" index="{number}"<|sep|>{tags}<|close|>call<|sep|>',
        "",
        '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
    )
    solar = "<|tool_call:begin|>x7y{number}<|tool_call:name|>{name}<|tool_call:args|>{json}<|tool_call:end|>"
    array = "[" + each("{object}", ", ") + "]"
    kimi = "<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>{json}<|tool_call_end|>"
    minimax = each('<invoke name="{name}">\n{tags}</invoke>\n', "", '<parameter name="{key}">{value}</parameter>\n')
    return {
        "hermes": each("<tool_call>\n{object}\n</tool_call>", "\n"),
        "smollm2": f"<tool_call>{array}</tool_call>",
        "nemotron": f"<TOOLCALL>{array}</TOOLCALL>",
        "granite": f"<|tool_call|>{array}",
        "mistral-array": f"[TOOL_CALLS] {array}",
        "mistral": each("[TOOL_CALLS]{name}[ARGS]{json}"),
        "llama3": each("{object}", "; ", key="parameters"),
        "qwen3-coder": each(
            "<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>",
            "\n",
            "<parameter={key}>\n{value}\n</parameter>\n",
        ),
        "glm": each(
            "<tool_call>{name}{tags}</tool_call>", "", "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
        ),
        "minimax-m2": f"<minimax:tool_call>\n{minimax}</minimax:tool_call>",
        "deepseek-v3": CALLS + each(f"{CALL}function{SEP}{{name}}\n```json\n{{json}}\n```{END_CALL}", "\n") + END_CALLS,
        "deepseek-v3.1": CALLS + each(f"{CALL}{{name}}{SEP}{{json}}{END_CALL}") + END_CALLS,
        "deepseek-v3.2": dsml("function_calls"),
        "deepseek-v4": dsml("tool_calls"),
        "kimi-k2": f"<|tool_calls_section_begin|>{each(kimi)}<|tool_calls_section_end|>",
        "gemma4": each("<|tool_call>call:{name}{gemma}<tool_call|>"),
        "lfm2": "<|tool_call_start|>[" + each("{name}({python})", ", ") + "]<|tool_call_end|>",
        "pythonic": "[" + each("{name}({python})", ", ") + "]",
        "xlam": array,
        "functools": f"functools{array}",
        "apriel": f"<tool_calls>{array}</tool_calls>",
        "minimax-m1": "<tool_calls>\n" + each("{object}\n") + "</tool_calls>",
        "apertus": "<|tools_prefix|>[" + each('{{"{name}": {json}}}', ", ") + "]<|tools_suffix|>",
        "internlm2": each("<|action_start|><|plugin|>\n{object}<|action_end|>"),
        "granite-20b": each("<function_call> {object}", "\n"),
        "gigachat": each("<|function_call|>{object}"),
        "functionary-v3.1": each("<function={name}>{json}</function>"),
        "functionary-v3.2": each("{name}\n{json}", ">>>"),
        "functiongemma": each("<start_function_call>call:{name}{gemma}<end_function_call>").replace(
            '<|"|>', "<escape>"
        ),
        "seed-oss": each(
            "<seed:tool_call>\n<function={name}>\n{tags}</function>\n</seed:tool_call>",
            "\n",
            "<parameter={key}>{value}</parameter>\n",
        ),
        "minicpm5": each(
            '<function name="{name}">{tags}</function>', "\n", '<param name="{key}"><![CDATA[{value}]]></param>'
        ),
        "hy3": arg_tags("%s:opensource", "<tool_sep>"),
        "k2-horizon": arg_tags("ifm|%s"),
        "command-a": actions,
        "cohere-moe": actions,
        "muse": each(
            ' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n{tags}</atem:invoke>\n'
            "</atem:function_calls>",
            "<|eom|><|start|>assistant",
            '<atem:parameter name="{key}">{value}</atem:parameter>\n',
        ),
        "inkling": each(
            '{name}<|content_invoke_tool_json|>{{"name":"{name}","args":{json}}}<|end_message|>', "<|message_model|>"
        ),
        "solar": f"<|tool_calls|>{each(solar)}",
        "kimi-k3": f"<|open|>tools<|sep|>{k3_calls}<|close|>tools<|sep|>",
        "harmony": each(
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json}", "<|end|><|start|>assistant"
        ),
    }[format]


def chat(call="", around="%s", tools="{{ tools | tojson }}", thought="", opening=""):
    """Return a template. In `call`, `f` is the function, and `around` stands around all of a turn's calls."""
    calls = around % ("{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}")
    return (
        ("{% if tools %}" + tools + "{% endif %}{% for m in messages %}<|role|>{{ m.role }} {{ m.tool_call_id }}:")
        + ("{% if m.reasoning_content %}" + thought.replace("%s", "{{ m.reasoning_content }}") + "{% endif %}")
        + ("{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|done|>{% endfor %}")
        + ("{% if add_generation_prompt %}<|role|>assistant :" + opening + "{% endif %}")
    )


def parameters(text):
    return "{% for k, v in f.arguments.items() %}{% set x = v if v is string else v | tojson %}" + text + "{% endfor %}"


class Family(NamedTuple):
    """A family's format and template, and what its models write around a thought and a text."""

    format: str
    template: str
    thought: str = ""
    answer: str = "%s"
    end_of_calls: str = "<|done|>"
    end_of_answer: str = "<|done|>"

    @property
    def markers(self):
        """Those in its template and its turns, which the tests make special tokens."""
        text = self.template + self.thought + write(self.format, [("f", {"a": "b"})]) + self.answer
        marker = r"<[|\uff5c][^<>\s]+(?<!invoke)(?<!_calls)(?<!parameter)>|<\w+\|>|\[/?[A-Z_]{4,}\]"
        return sorted(set(re.findall(rf"{DSML}|(?!<{DSML}){marker}|</?(?:think|tool_call|arg_key|arg_value)>", text)))


def in_blocks(format, thought, answer, closing, call, around="%s"):
    """Return a family whose answers have a header, and a `closing` that is not the turn's end."""
    content = "{% if m.content and m.role == 'assistant' %}" + answer % "{{ m.content }}" + closing
    template = chat(call, around, thought=thought).replace(
        "{{ m.content }}", content + "{% else %}{{ m.content }}{% endif %}"
    )
    return Family(format, template, thought, answer, EOS, EOS)


_THINK = "<think>%s</think>"
_OPENED = "<think>{{ '</think>' if enable_thinking is false }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_DSML_CALL = (
    f'<{DSML}invoke name="{{{{ f.name }}}}">'
    + parameters(
        f'<{DSML}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | lower }}}}">{{{{ x }}}}</{DSML}parameter>'
    )
    + f"</{DSML}invoke>"
)
_HARMONY = """\
<|start|>system<|message|>Effort: {{ reasoning_effort or 'medium' }}<|end|>\
<|start|>developer<|message|>{{ messages[0].content if messages[0].role == 'system' }}\
{{ tools | tojson if tools }}<|end|>\
{% for m in messages %}{% if m.tool_calls %}{{ raise_exception('one text only') if m.content and m.thinking }}\
{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>\
{% endif %}<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}\
<|channel|>commentary json<|message|>\
{{ m.tool_calls[0].function.arguments | tojson }}<|call|>\
{% elif m.role == 'tool' %}<|start|>functions.{{ m.name }} to=assistant<|message|>{{ m.content }}<|end|>\
{% elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>\
{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}\
{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}{% endfor %}\
{{ '<|start|>assistant' if add_generation_prompt }}"""
_GEMMA = """\
{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}\
{% for m in messages if m.role != 'tool' %}<|turn>{{ m.role }}:\
{% if m.reasoning %}<|channel>thought {{ m.reasoning }}<channel|>{% endif %}\
{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}\
{% for k, v in c.function.arguments | dictsort %}\
{{ k }}:{{ '<|"|>' + v + '<|"|>' if v is string else v }}{{ ',' if not loop.last }}{% endfor %}\
}<tool_call|>{% endfor %}\
{% for r in m.tool_responses %}<|tool_response>{{ r.name }}={{ r.response }}<tool_response|>{% endfor %}\
{% if m.content %}{{ m.content }}<turn|>{% endif %}{% endfor %}\
{% if add_generation_prompt and not messages[-1].tool_responses %}<|turn>assistant:\
{{ '<|channel>thought <channel|>' if not enable_thinking }}{% endif %}"""

FAMILIES = {
    "qwen3": Family("hermes", chat(f"<tool_call>{_OBJECT}</tool_call>", thought=_THINK), _THINK),
    "qwen3.5": Family(
        "qwen3-coder",
        chat(
            "<tool_call><function={{ f.name }}>"
            + parameters("<parameter={{ k }}>{{ x }}</parameter>")
            + "</function></tool_call>",
            thought=_THINK,
            opening=_OPENED,
        ),
        "%s\n</think>\n\n",
    ),
    "gpt-oss": Family(
        "harmony",
        _HARMONY,
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        "<|channel|>final<|message|>%s",
        "<|call|>",
        "<|return|>",
    ),
    "gemma4": Family("gemma4", _GEMMA, "<|channel>thought\n%s<channel|>", "%s", "<|tool_response>", "<turn|>"),
    "mistral3": Family(
        "mistral",
        "{# [THINK] [/THINK] #}" + chat("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        "[THINK]%s[/THINK]",
    ),
    "mixtral": Family("mistral-array", chat(_OBJECT + "{{ ', ' if not loop.last }}", "[TOOL_CALLS] [%s]")),
    "glm": Family(
        "glm",
        "{# <|observation|> #}"
        + chat(
            "<tool_call>{{ f.name }}"
            + parameters("<arg_key>{{ k }}</arg_key><arg_value>{{ x }}</arg_value>")
            + "</tool_call>",
            thought=_THINK,
        ),
        "\n<think>%s</think>\n",
        end_of_calls="<|observation|>",
    ),
    "deepseek-r1": Family(
        "deepseek-v3",
        chat(
            f"{CALL}function{SEP}{{{{ f.name + '\\n```json\\n' + f.arguments }}}}\n```{END_CALL}",
            f"{CALLS}%s{END_CALLS}",
            tools="",
            thought=_THINK,
            opening="<think>",
        ),
        "%s</think>",
    ),
    "deepseek-v3.1": Family(
        "deepseek-v3.1",
        chat(
            f"{CALL}{{{{ f.name + '{SEP}' + f.arguments }}}}{END_CALL}",
            f"{CALLS}%s{END_CALLS}",
            tools="",
            thought=_THINK,
            opening="{{ '<think>' if thinking else '</think>' }}",
        ),
        "%s</think>",
    ),
    "deepseek-v3.2": Family("deepseek-v3.2", chat(_DSML_CALL, f"<{DSML}function_calls>%s</{DSML}function_calls>")),
    "deepseek-v4": Family("deepseek-v4", chat(_DSML_CALL, f"<{DSML}tool_calls>%s</{DSML}tool_calls>")),
    "nemotron-nano-2": Family(
        "nemotron",
        chat(
            _OBJECT + "{{ ', ' if not loop.last }}",
            "<TOOLCALL>[%s]</TOOLCALL>",
            thought=_THINK,
            opening="<think>{{ '</think>' if '/no_think' in messages[0].content }}",
        ),
        "%s</think>\n\n",
    ),
    "granite3": Family("granite", chat(tools="Begin with <|tool_call|>. {{ tools | tojson(indent=2) }}")),
    "minimax-m2": Family(
        "minimax-m2",
        chat(
            '<invoke name="{{ f.name }}">' + parameters('<parameter name="{{ k }}">{{ x }}</parameter>') + "</invoke>",
            "<minimax:tool_call>%s</minimax:tool_call>",
            thought=_THINK,
            opening="<think>",
        ),
        "%s</think>\n\n",
    ),
    "kimi-k2": Family(
        "kimi-k2",
        chat(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
            "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>",
        ),
    ),
    "llama4": Family(
        "pythonic", chat('{{ f.name }}(x="{{ f.arguments }}")', "[%s]", "Write [tool(key=value)]. {{ tools | tojson }}")
    ),
    "xlam": Family("xlam", chat(_OBJECT + "{{ ', ' if not loop.last }}", "[%s]")),
    "phi4-mini": Family("functools", chat(_OBJECT, tools="Write functools[...]. {{ tools | tojson }}")),
    "apriel": Family(
        "apriel",
        chat(
            _OBJECT + "{{ ', ' if not loop.last }}",
            "<tool_calls>[%s]</tool_calls>",
            thought="%s[BEGIN FINAL RESPONSE]",
            opening="Here are my reasoning steps:\n",
        ),
        "%s\n[BEGIN FINAL RESPONSE]\n",
    ),
    "apertus": Family(
        "apertus",
        chat(
            """{{ {f.name: f.arguments} | tojson }}{{ ', ' if not loop.last }}""",
            "<|tools_prefix|>[%s]<|tools_suffix|>",
            thought="<|inner_prefix|>%s<|inner_suffix|>",
        ),
        "<|inner_prefix|>%s<|inner_suffix|>",
    ),
    "command-a": in_blocks(
        "command-a",
        "<|START_THINKING|>%s<|END_THINKING|>",
        "<|START_RESPONSE|>%s",
        "<|END_RESPONSE|>",
        """{"tool_call_id": "0", "tool_name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}},""",
        "<|START_ACTION|>[%s]<|END_ACTION|>",
    ),
    "muse": in_blocks(
        "muse",
        " to=self<|message|>%s<|eom|><|start|>assistant",
        " to=user<|message|>%s",
        "",
        ' to={{ f.name }}<|message|><atem:function_calls><atem:invoke name="{{ f.name }}">'
        + parameters('<atem:parameter name="{{ k }}">{{ x }}</atem:parameter>')
        + "</atem:invoke></atem:function_calls>",
    ),
    "inkling": in_blocks(
        "inkling",
        "<|content_thinking|>%s<|end_message|><|message_model|>",
        "<|content_text|>%s",
        "<|end_message|>",
        """{{ f.name }}<|content_invoke_tool_json|>{{ {'name': f.name, 'args': f.arguments} | tojson }}""",
    ),
    "solar": in_blocks(
        "solar",
        "<|think|>%s<|end|><|begin|>assistant",
        "<|content|>%s",
        "<|end|>",
        "<|tool_call:begin|>{{ c.id }}<|tool_call:name|>{{ f.name }}<|tool_call:args|>{{ f.arguments | tojson }}",
        "<|tool_calls|>%s",
    ),
    "kimi-k3": in_blocks(
        "kimi-k3",
        "<|open|>think<|sep|>%s<|close|>think<|sep|>",
        "<|open|>response<|sep|>%s",
        "<|close|>response<|sep|><|close|>message<|sep|>",
        '<|open|>call tool="{{ f.name }}" index="1"<|sep|>'
        + parameters(
            """<|open|>argument key="{{ k }}" type="{{ 'string' if v is string else 'number' }}"<|sep|>{{ x }}"""
            "<|close|>argument<|sep|>"
        )
        + "<|close|>call<|sep|>",
        "<|open|>tools<|sep|>%s<|close|>tools<|sep|>",
    ),
    "functionary-v3.2": in_blocks(
        "functionary-v3.2", "", "all\n%s", "", "{# >>>all #}{{ f.name }}\n{{ f.arguments | tojson }}"
    ),
    "lfm2": Family("lfm2", chat(tools="List of tools: <|tool_list_start|>{{ tools | tojson }}")),
}
