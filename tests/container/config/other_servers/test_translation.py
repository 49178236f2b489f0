import json

import pytest

from mainstay.container.config.arguments import SPECS, parse
from mainstay.container.config.other_servers import conversions, options
from mainstay.engine.protocol.errors import StartError

LMI = {"OPTION_MODEL_ID": "owner/model"}
VLLM = {"SM_VLLM_MODEL": "owner/model"}
ROLLING = LMI | {"OPTION_ROLLING_BATCH": "vllm"}
ON_SAGEMAKER = {"MAINSTAY_BEHIND_SAGEMAKER": "true"}
YARN = {"rope_type": "yarn", "factor": 4.0}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


def has(settings, **wanted):
    return {name: getattr(settings, name) for name in wanted} == wanted


def both(name, text):
    return [LMI | {f"OPTION_{name}": text}, VLLM | {f"SM_VLLM_{name}": text}]


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("DTYPE", "bf16", {"dtype": "bfloat16"}),
        ("DTYPE", "float", {"dtype": "float32"}),
        ("MAX_MODEL_LEN", " 8192 ", {"max_total_tokens": 8192}),
        ("MAX_MODEL_LEN", "32K", {"max_total_tokens": 32768}),
        ("MAX_MODEL_LEN", "25.6k", {"max_total_tokens": 25600}),
        ("MAX_MODEL_LEN", "auto", {"max_total_tokens": None}),
        ("TENSOR_PARALLEL_SIZE", "4", {"num_shard": 4}),
        ("TENSOR_PARALLEL_DEGREE", "max", {"num_shard": None}),
        ("MAX_NUM_SEQS", "8", {"max_batch_size": 8}),
        ("MAX_NUM_BATCHED_TOKENS", "2048", {"max_batch_prefill_tokens": 2048}),
        ("GPU_MEMORY_UTILIZATION", ".85", {"cuda_memory_fraction": 0.85}),
        ("ENFORCE_EAGER", "True", {"cuda_graphs": ()}),
        ("ENFORCE_EAGER", "false", {"cuda_graphs": None}),
        ("ENABLE_PREFIX_CACHING", "false", {"prefix_caching": False}),
        ("NO_ENABLE_PREFIX_CACHING", "true", {"prefix_caching": False}),
        ("QUANTIZATION", "awq_marlin", {"quantize": "awq"}),
        ("QUANTIZE", "bitsandbytes", {"quantize": "bitsandbytes-nf4"}),
        ("TOOL_CALL_PARSER", "llama3_json", {"tool_format": "llama3"}),
        ("REASONING_PARSER", "deepseek_r1", {"reasoning_format": "think", "separate_reasoning": True}),
        ("REASONING_PARSER", "granite", {"reasoning_format": "auto", "separate_reasoning": True}),
        ("SERVED_MODEL_NAME", '["a", "b"]', {"served_model_name": ("a", "b")}),
        ("GENERATION_CONFIG", "vllm", {"checkpoint_sampling": False}),
        ("SPECULATIVE_CONFIG", '{"method": "ngram", "num_speculative_tokens": 3}', {"speculate": 3}),
        ("SPECULATIVE_CONFIG", '{"method": "eagle3", "num_speculative_tokens": 3}', {"speculate": 0}),
        ("HF_OVERRIDES", json.dumps({"text_config": {"rope_parameters": YARN}}), {"rope_parameters": json.dumps(YARN)}),
        ("ALLOWED_ORIGINS", '["https://example.com"]', {"cors_allow_origin": ("https://example.com",)}),
        ("API_KEY", "two words", {"api_key": "two words"}),
        ("LORA_MODULES", "a=/x b=o/y", {"lora_adapters": (("a", "/x", None), ("b", "o/y", None))}),
        (
            "LORA_MODULES",
            '{"name": "a", "path": "/x"} {"name": "b", "path": "/y"}',
            {"lora_adapters": (("a", "/x", None), ("b", "/y", None))},
        ),
        ("ENABLE_LORA", "true", {"has_adapter_routes": False}),
    ],
    ids=str,
)
def test_an_option_is_honoured_under_either_prefix(name, text, wanted):
    for variables in both(name, text):
        assert has(parse([], variables)[0], model_id="owner/model", **wanted)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("MAX_MODEL_LEN", "8192 # tokens", "must be a number of tokens.* Given: '8192 # tokens'"),
        ("DTYPE", "int8", "must be one of auto"),
        ("TOOL_CALL_PARSER", "jamba", "must be one of"),
        ("HF_OVERRIDES", '{"num_hidden_layers": 2}', "must be a JSON object with only rope"),
        ("ENTRYPOINT", "handler.py", "is not supported unless it is djl_python.huggingface"),
        ("MIDDLEWARE", "hunter2.Auth", "is not supported: no code of yours is run"),
        ("SSL_KEYFILE", "/hunter2", "is not supported: there is no TLS"),
        ("PIPELINE_PARALLEL_SIZE", "2", "is not supported unless it is 1"),
        ("TASK", "text-embedding", "is not supported .* only text is generated"),
        ("MAX_MODEL_LENGTH", "hunter2", "is not known, and may change answers or access"),
        ("API_KEY", '["hunter2", "b"]', "must be a single key"),
    ],
)
def test_what_cannot_be_honoured_stops_the_start_unless_it_is_waived(name, text, message):
    for variables in both(name, text):
        [_, variable] = variables
        with pytest.raises(StartError, match=f"{variable} {message}") as raised:
            parse([], variables)
        assert "hunter2" not in str(raised.value)
        assert parse([], variables | {"MAINSTAY_IGNORED_OPTIONS": f"x, {variable.lower()}"})[1] == [variable]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (LMI | {"OPTION_DTYPE": "fp16", "DTYPE": "bf16"}, "DTYPE and OPTION_DTYPE are one setting"),
        (LMI | {"OPTION_QUANTIZE": "awq", "OPTION_QUANTIZATION": "fp8"}, "are one setting, but their values differ"),
        (LMI | {"HF_MODEL_ID": "other/model"}, "HF_MODEL_ID and OPTION_MODEL_ID are one setting"),
        (LMI | VLLM, "OPTION_MODEL_ID is LMI's and SM_VLLM_MODEL is vLLM's"),
        (LMI | {"OPTION_ROLLING_BATCH": "disable"}, "the replies of dynamic batching are not served"),
        (LMI | {"SERVING_BATCH_SIZE": "4"}, "SERVING_BATCH_SIZE is not supported unless it is 1"),
        (LMI | {"DJL_ENTRY_POINT": "mine.py"}, "DJL_ENTRY_POINT is not supported"),
        (ROLLING | {"OPTION_OUTPUT_FORMATTER": "mine"}, "must be one of json, jsonlines, sse"),
        (VLLM | {"CUSTOM_FASTAPI_INVOCATION_HANDLER": "a.py:f"}, "no code of yours is run"),
        (VLLM | ON_SAGEMAKER | {"VLLM_API_KEY": "k"}, "VLLM_API_KEY never guarded /invocations"),
        (VLLM | {"SM_VLLM_LORA_MODULES": "a=/x", "SM_VLLM_SERVED_MODEL_NAME": "a"}, "both have the name a"),
    ],
    ids=str,
)
def test_settings_that_do_not_go_together(variables, message):
    with pytest.raises(StartError, match=message):
        parse([], variables)


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"MODEL_ID": "m", "TENSOR_PARALLEL_DEGREE": "2", "SERVING_PORT": "1"}, None),
        (VLLM, None),
        (LMI, "async"),
        (LMI | {"OPTION_ROLLING_BATCH": "disable", "OPTION_ASYNC_MODE": "true"}, "async"),
        (ROLLING | {"OPTION_ENTRYPOINT": "djl_python.lmi_vllm.vllm_async_service"}, "async"),
        (ROLLING, "rolling"),
        (LMI | {"OPTION_ROLLING_BATCH": "lmi-dist"}, "rolling"),
        ({"MODEL_ID": "m", "MAINSTAY_LMI_VERSION": "16"}, "rolling"),
        ({"MODEL_ID": "m", "MAINSTAY_LMI_VERSION": "17"}, "async"),
        (ROLLING | {"MAINSTAY_LMI_FORMAT": "off"}, "off"),
        ({"MODEL_ID": "m", "OPTION_DTYPE": ""}, None),
    ],
    ids=str,
)
def test_the_wire_format(variables, wanted):
    assert parse([], variables)[0].lmi_format == wanted


def test_defaults_are_those_of_the_server_that_the_variables_were_for():
    of_both = {"max_concurrent_requests": 1000, "separate_reasoning": False, "continue_final_message": False}
    assert has(parse([], LMI)[0], num_shard=None, served_model_name=("lmi",), **of_both)
    assert has(parse([], VLLM)[0], num_shard=1, served_model_name=(), **of_both)
    assert has(parse([], VLLM | {"NUM_SHARD": "2", "MAX_CONCURRENT_REQUESTS": "9"})[0], num_shard=2)
    assert has(parse([], {"MODEL_ID": "m"})[0], max_concurrent_requests=128, separate_reasoning=True)
    assert parse([], LMI | ON_SAGEMAKER | {"OPTION_ENABLE_LORA": "true"})[0].has_adapter_routes


def test_what_loses_or_has_no_effect_is_listed():
    variables = LMI | {
        "OPTION_DTYPE": "fp16",
        "OPTION_TENSOR_PARALLEL_DEGREE": "2",
        "OPTION_TGI_COMPAT": "true",
        "OPTION_TRUST_REMOTE_CODE": "true",
        "OPTION_ROPE_SCALING": json.dumps(YARN),
        "OPTION_ROPE_THETA": "1e6",
        "SERVING_JOB_QUEUE_SIZE": "50",
        "SERVING_FAIL_FAST": "true",
        "SM_NUM_GPUS": "4",
        "TENSOR_PARALLEL_DEGREE": "8",
        "VLLM_USE_V1": "1",
    }
    settings, listed = parse(["--dtype", "float32"], variables)
    assert has(settings, dtype="float32", num_shard=2, max_concurrent_requests=50, lmi_tgi_compat=False)
    assert json.loads(settings.rope_parameters) == YARN | {"rope_theta": 1e6}
    assert sorted(listed) == [
        "OPTION_DTYPE",
        "OPTION_TGI_COMPAT",
        "OPTION_TRUST_REMOTE_CODE",
        "SERVING_FAIL_FAST",
        "SM_NUM_GPUS",
        "TENSOR_PARALLEL_DEGREE",
        "VLLM_USE_V1",
    ]
    left_out = {"SM_VLLM_ENABLE_SLEEP_MODE": "false", "SM_VLLM_CHAT_TEMPLATE": "false"}
    assert parse([], VLLM | left_out)[1] == sorted(left_out)


PROPERTIES = (
    "\ufeff# written on Windows\r\n"
    "engine=Python\r\n"
    "! another comment\r\n"
    "  option.model_id = owner/model  \r\n"
    "option.entryPoint:djl_python.huggingface\r\n"
    "option.rolling_batch vllm\r\n"
    "option.dtype=fp32\r\n"
    "option.dtype=fp16\r\n"
    "option.quantize=\r\n"
    "option.max_model_len=40\\\r\n    96\r\n"
    "option.chat_template=./chat.jinja\r\n"
    "option.tgi_compat=true\r\n"
    "job_queue_size=77"
)


@pytest.mark.parametrize("inner", ["", "mymodel/"])
def test_a_folder_with_nothing_but_properties(tmp_path, inner):
    mount = fill(tmp_path, {f"{inner}serving.properties": PROPERTIES, f"{inner}chat.jinja": "", ".DS_Store": ""})
    wanted = {"model_id": "owner/model", "max_total_tokens": 4096, "max_concurrent_requests": 77, "quantize": None}
    wanted["chat_template"] = f"{mount}/{inner}chat.jinja"

    alone, listed = parse([], {}, mount)
    assert has(alone, dtype="float16", lmi_format=None, lmi_tgi_compat=False, separate_reasoning=True, **wanted)
    assert sorted(listed) == ["engine", "option.entryPoint", "option.rolling_batch", "option.tgi_compat"]

    for named in ({}, {"HF_MODEL_ID": mount}):
        settings, listed = parse([], {"OPTION_DTYPE": "int8", **named}, mount)
        assert has(settings, dtype="float16", lmi_format="rolling", lmi_tgi_compat=True, **wanted)
        assert "OPTION_DTYPE" in listed
    settings, listed = parse([], {"DTYPE": "bf16"}, mount)
    assert (settings.dtype, "option.dtype" in listed) == ("bfloat16", True)


def test_a_file_alone_does_not_swap_the_model_beside_it(tmp_path):
    mount = fill(tmp_path, {"serving.properties": "option.model_id=owner/other", "config.json": "{}"})
    settings, listed = parse([], {}, mount)
    assert (settings.model_id, listed) == (mount, ["option.model_id"])
    assert parse([], {"OPTION_DTYPE": "fp16"}, mount)[0].model_id == "owner/other"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("option.x=\\u12", "serving.properties cannot be read"),
        ("option.dtype=fp16".encode("utf-16"), "it is not text in UTF-8"),
        ("option.n_positions=2048", "option.n_positions is not known"),
    ],
)
def test_properties_that_stop_the_start(tmp_path, content, message):
    mount = fill(tmp_path, {"serving.properties": content})
    with pytest.raises(StartError, match=message):
        parse([], {}, mount)
    assert parse([], {"MAINSTAY_IGNORED_OPTIONS": "serving.properties"}, mount)[1] == ["serving.properties"]


def test_a_handler_is_refused_where_the_other_server_would_run_it(tmp_path):
    mount = fill(tmp_path, {"model.py": "", "config.json": "{}"})
    assert parse([], {}, mount)[1] == []
    for variables in ({"OPTION_DTYPE": "fp16"}, {"SM_VLLM_DTYPE": "half"}):
        with pytest.raises(StartError, match=r"model\.py may change requests or replies"):
            parse([], variables, mount)
        assert parse([], variables | {"MAINSTAY_IGNORED_OPTIONS": "model.py"}, mount)[1] == ["model.py"]


def test_the_adapters_folder(tmp_path):
    files = ("config.json", "adapters/sql/adapter_config.json", "adapters/law/adapter_config.json", "adapters/README")
    mount = fill(tmp_path, dict.fromkeys(files, "{}"))
    enabled = {"OPTION_ENABLE_LORA": "true", "LORA_ADAPTERS": "sql=owner/sql"}
    assert parse([], enabled, mount)[0].lora_adapters == (
        ("sql", "owner/sql", None),
        ("law", f"{mount}/adapters/law", None),
    )
    settings, listed = parse([], {"OPTION_ENABLE_LORA": "false"}, mount)
    assert (settings.lora_adapters, settings.merge_adapter, listed) == ((), False, ["adapters/"])
    fill(tmp_path, {"adapters/law/model.py": ""})
    with pytest.raises(StartError, match=r"adapters/law/model\.py may change"):
        parse([], enabled, mount)


def test_vllm_s_image_takes_hf_model_id_last(tmp_path):
    mount = fill(tmp_path, {"config.json": "{}"})
    variables = {"HF_MODEL_ID": "hub/model", "SM_VLLM_DTYPE": "half"}
    assert parse([], variables)[0].model_id == "hub/model"
    settings, listed = parse([], variables, mount)
    assert (settings.model_id, listed) == (mount, ["HF_MODEL_ID"])
    for named in ({}, {"HF_MODEL_ID": mount}):
        assert parse([], variables | VLLM | named, mount)[0].model_id == "owner/model"


def test_the_tables_name_each_option_once_and_only_what_exists():
    names = [name for row in (*options.HONOURED, *options.REFUSED) for name in row.names.split()]
    names += [*options.WITHOUT_EFFECT, *options.OF_WIRE_FORMAT]
    assert [name for name in names if sum(options.is_among(name, [other]) for other in names) != 1] == []
    assert {row.setting for row in options.HONOURED} <= SPECS.keys()
    for setting, table in [
        ("tool_format", conversions.TOOL_PARSERS),
        ("reasoning_format", conversions.REASONING_PARSERS),
        ("quantize", conversions.QUANTIZATIONS),
    ]:
        assert all(SPECS[setting].read(text) == text for text in table.values() if text)
