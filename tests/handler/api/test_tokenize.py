"""vLLM's tokenizer routes against transformers, and the list of models through both SDKs."""

import anthropic
import openai
import pytest

from bench.server import MODEL

TEXT = "Naïve 🦊 tides<|im_end|>\n"
HELLO = [{"role": "user", "content": "Héllo"}]


@pytest.fixture(params=["directly", "through /invocations"])
def call(front, request):
    def through_invocations(path, body=None):
        return front.call("/invocations", body or {}, {"X-Amzn-SageMaker-Custom-Attributes": f"route={path}"})

    return front.call if request.param == "directly" else through_invocations


def test_a_text_goes_to_tokens_and_back(call, tokenizer):
    ids = tokenizer.encode(TEXT)
    reply = call("/tokenize", {"prompt": TEXT, "model": "any", "return_token_strs": True}).json
    assert (reply["tokens"], reply["count"]) == (ids, len(ids))
    assert reply["token_strs"] == tokenizer.convert_ids_to_tokens(ids)
    assert [token["id"] for token in call("/tokenize", {"inputs": TEXT}).json] == ids
    assert call("/detokenize", {"tokens": ids}).json == {"prompt": TEXT}
    assert (call("/tokenize", {"prompt": ""}).json["tokens"], call("/detokenize", {"tokens": []}).json["prompt"]) == (
        [],
        "",
    )


@pytest.mark.parametrize("opens_a_turn", [False, True])
def test_a_conversation_s_tokens_are_the_template_s(call, tokenizer, opens_a_turn):
    wanted = tokenizer.apply_chat_template(HELLO, add_generation_prompt=opens_a_turn)["input_ids"]
    assert call("/tokenize", {"messages": HELLO, "add_generation_prompt": opens_a_turn}).json["tokens"] == wanted


def test_the_tokenizer_s_facts(call, front, tokenizer):
    info = call("/tokenizer_info").json
    assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, tokenizer.chat_template)
    context = front.call("/info").json["max_total_tokens"]
    assert info["model_max_length"] == call("/tokenize", {"prompt": "a"}).json["max_model_len"] == context


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {"text": "a"}, "must have `inputs`, `messages` or `prompt`"),
        ("/tokenize", {"prompt": ["a"]}, "Expected `str`, got `array` - at `prompt`"),
        ("/detokenize", {"tokens": [1, -1]}, "`tokens` token ids must be >= 0 and < 49152. Given: -1 at index 1"),
        ("/detokenize", {"tokens": [2**70]}, "`tokens` token ids must be"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(front, path, body, cause):
    reply = front.call(path, body)
    assert (reply.status, cause in reply.json["error"]) == (422, True)


@pytest.mark.parametrize("sdk", [openai, anthropic], ids=lambda sdk: sdk.__name__)
def test_an_sdk_lists_the_model_and_gets_it_by_its_id(front, sdk):
    url = f"{front.url}/v1" if sdk is openai else front.url
    with sdk.Client(base_url=url, api_key="none", _strict_response_validation=True) as client:
        [listed] = client.models.list()
        assert (listed.id, client.models.retrieve(MODEL).to_dict()) == (MODEL, listed.to_dict())
        with pytest.raises(sdk.NotFoundError, match="'other/model' is not served here"):
            client.models.retrieve("other/model")
