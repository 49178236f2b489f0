"""--chat-template and TOKENIZER_CONFIG_PATH."""

import json

import pytest
from tokenizers import Tokenizer

from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoint.test_sources import lay
from tests.engine.checkpoints import save_tiny
from tests.engine.starting import save_tokenizer, start

TEMPLATE = "{% for message in messages %}é{{ message.content }}<|end|>\\n{% endfor %}"
END = 290


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"))
    save_tokenizer(folder, END)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    own = {"chat_template.jinja": "own", "additional_chat_templates/tool_use.jinja": "own tools"}
    return lay(folder, own | {"tokenizer_config.json": '{"bos_token": "t1", "eos_token": "t2"}'})


def test_a_template_s_text_or_file_replaces_the_model_s_and_ends_its_turns(model, tmp_path):
    own = start(model).info
    assert (own.chat_template, own.tool_template, own.eos_ids) == ("own", "own tools", {2})
    (tmp_path / "saved on windows").write_text(TEMPLATE, encoding="utf-8-sig")
    for setting in (TEMPLATE, tmp_path / "saved on windows"):
        info = start(model, MAINSTAY_CHAT_TEMPLATE=setting).info
        assert (info.chat_template, info.tool_template, info.eos_ids) == (TEMPLATE, None, {2, END})


def test_a_tokenizer_config_gives_what_it_has(model, tmp_path):
    def info_with(config, **variables):
        (tmp_path / "config").write_text(json.dumps(config))
        return start(model, TOKENIZER_CONFIG_PATH=tmp_path / "config", **variables).info

    info = info_with(
        {"chat_template": "{{ messages[-1].content }}{{ eos_token }}", "eos_token": {"content": "<|end|>"}}
    )
    assert (info.special_tokens, info.eos_ids) == ({"bos_token": "t1", "eos_token": "<|end|>"}, {2, END})
    named = {"chat_template": [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]}
    assert (info_with(named).chat_template, info_with(named).tool_template) == ("a", "b")
    assert info_with(named, MAINSTAY_CHAT_TEMPLATE=TEMPLATE).chat_template == TEMPLATE
    assert info_with({"bos_token": None, "model_max_length": 1e30}).chat_template == "own"


@pytest.mark.parametrize(
    ("variable", "content", "message"),
    [
        ("MAINSTAY_CHAT_TEMPLATE", None, "--chat-template names the file .*: No such file"),
        ("MAINSTAY_CHAT_TEMPLATE", b"\n", "an empty template"),
        ("MAINSTAY_CHAT_TEMPLATE", b"\xff\xfe", "cannot be read: 'utf-8' codec"),
        ("MAINSTAY_CHAT_TEMPLATE", b"a\n{% if %}", "an error in line 2"),
        ("TOKENIZER_CONFIG_PATH", None, "--tokenizer-config-path names the file"),
        ("TOKENIZER_CONFIG_PATH", b"{{ messages }}", "is no tokenizer config"),
        ("TOKENIZER_CONFIG_PATH", b'{"chat_template": 1}', r"is no tokenizer config: .*\$\.chat_template"),
    ],
)
def test_a_file_that_will_not_do_stops_the_start(model, tmp_path, variable, content, message):
    if content:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(StartError, match=message):
        start(model, **{variable: tmp_path / "file"})
