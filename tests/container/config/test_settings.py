import pytest

from mainstay.container.config.arguments import SPECS, drop_placeholders, hub_token, parse, variables
from mainstay.container.config.settings import WITHOUT_EFFECT
from mainstay.container.supervisor.resources import count_workers
from mainstay.engine.protocol.errors import StartError


def read(*flags, **variables):
    return parse(list(flags), {"MODEL_ID": "m"} | variables)[0]


@pytest.mark.parametrize(
    ("flags", "variables", "wanted"),
    [
        ([], {"HF_MODEL_ID": " a/b ", "HF_MODEL_REVISION": "v2"}, {"model_id": "a/b", "revision": "v2"}),
        (["--model-id=c"], {"HF_MODEL_ID": "a/b"}, {"model_id": "c"}),
        ([], {"PORT": "80", "SAGEMAKER_BIND_TO_PORT": "9001"}, {"port": 9001}),
        (["-p", "81"], {"PORT": "80"}, {"port": 81}),
        ([], {"PORT": "", "DTYPE": " ", "QUANTIZE": ""}, {"port": 8080, "dtype": None}),
        ([], {"QUANTIZE": "eetq", "HF_MODEL_QUANTIZE": "Bitsandbytes_NF4"}, {"quantize": "bitsandbytes-nf4"}),
        ([], {"HOSTNAME": "3f2a9c1d"}, {"hostname": "0.0.0.0"}),
        (["--hostname", "localhost"], {}, {"hostname": "127.0.0.1"}),
        ([], {"MAX_INPUT_LENGTH": "10"}, {"max_input_tokens": 10}),
        ([], {"MAX_INPUT_LENGTH": "10", "MAX_INPUT_TOKENS": "10"}, {"max_input_tokens": 10}),
        (["--max-input-length", "11"], {}, {"max_input_tokens": 11}),
        ([], {"JSON_OUTPUT": "True", "MAINSTAY_STANDBY": "0"}, {"json_output": True, "standby": False}),
        (["--json-output", "--standby", "off"], {}, {"json_output": True, "standby": False}),
        ([], {"DTYPE": "BF16", "LOG_LEVEL": "router=debug,WARN"}, {"dtype": "bfloat16", "log_level": "warning"}),
        (["--num-shard", "1"], {"SM_NUM_GPUS": "1", "SHARDED": "False"}, {"num_shard": 1}),
        ([], {"SM_NUM_GPUS": "4", "NUM_SHARD": "2"}, {"num_shard": 4}),
        ([], {"SM_NUM_GPUS": "0", "CUDA_GRAPHS": "0"}, {"num_shard": None, "cuda_graphs": ()}),
        (["--cuda-graphs", "4, 1,2,"], {}, {"cuda_graphs": (1, 2, 4)}),
        (["-g", "90", "-e"], {"USE_PREFIX_CACHING": "0"}, {"drain_seconds": 90, "prefix_caching": False}),
        ([], {"GRACEFUL_TERMINATION_TIMEOUT": "5"}, {"drain_seconds": 5}),
    ],
    ids=str,
)
def test_settings_as_people_write_them(flags, variables, wanted):
    settings = read(*flags, **variables)
    assert {name: getattr(settings, name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ([], {"MODEL_ID": ""}, "no model was named"),
        ([], {"MAX_TOTAL_TOKENS": "4k"}, "MAX_TOTAL_TOKENS must be a whole number from 2 .* Given: '4k'"),
        ([], {"MAX_TOTAL_TOKENS": "4,096"}, "MAX_TOTAL_TOKENS must be a whole number"),
        (["--port", "70000"], {}, "--port must be a whole number from 0 to 65535"),
        (["--dtype", "int8"], {}, "--dtype must be one of"),
        (["--hostname", "my-host"], {}, "--hostname must be an IP address"),
        ([], {"MAINSTAY_HANG_SECONDS": "nan"}, "must be a number from 0.5"),
        ([], {"MAINSTAY_STANDBY": "maybe"}, "must be true or false"),
        ([], {"COMPUTE_TYPE": "a;b"}, "COMPUTE_TYPE must be"),
        ([], {"MAX_INPUT_LENGTH": "10", "MAX_INPUT_TOKENS": "11"}, "their values differ"),
        ([], {"MAX_INPUT_TOKENS": "10", "MAX_TOTAL_TOKENS": "10"}, "must be below --max-total-tokens"),
        ([], {"MAX_TOTAL_TOKENS": "99", "MAX_BATCH_TOTAL_TOKENS": "64"}, "Given: 99 and 64"),
        (["--quantize", "exl2"], {}, "--quantize must be one of awq, gptq"),
        (["--lora-adapters", "a=b@c@d"], {}, "--lora-adapters must be entries such as"),
        ([], {"SM_NUM_GPUS": "4", "SHARDED": "false"}, "--sharded is false, but --num-shard is 4"),
        ([], {"CUDA_GRAPHS": "true"}, "CUDA_GRAPHS must be batch sizes"),
        (["--disable-custom-kernels", "--attention-backend", "triton"], {}, "rules out --attention-backend triton"),
        ([], {"MAINSTAY_CLOUDWATCH_ENDPOINT": "my_llm"}, "must be up to 63 letters, digits and hyphens"),
        (["--max-total-token", "5"], {}, "unrecognized arguments: --max-total-token"),
    ],
    ids=str,
)
def test_a_wrong_setting_is_named(flags, variables, message):
    with pytest.raises(StartError, match=message):
        read(*flags, **variables)


@pytest.mark.parametrize("flags", [["--hf-token", "hunter2"], ["--hf-token=hunter2"]])
def test_a_secret_is_neither_ignored_nor_shown(flags):
    with pytest.raises(StartError, match=flags[0].partition("=")[0]) as raised:
        read(*flags)
    assert "hunter2" not in str(raised.value)


def test_settings_without_effect_are_listed():
    variables = {"MODEL_ID": "m", "ATTENTION": "paged", "MAINSTAY_STANDBYE": "0", "PATH": "/bin"}
    variables["MAINSTAY_SECRETS_ARN"] = "read before the settings"
    _, listed = parse(["--trust-remote-code", "--usage-stats", "off"], variables)
    assert listed == ["ATTENTION", "TRUST_REMOTE_CODE", "USAGE_STATS", "MAINSTAY_STANDBYE"]


def test_the_mounted_model_is_served_unless_another_is_named():
    assert parse([], {"HF_MODEL_ID": " "}, "/opt/ml/model")[0].model_id == "/opt/ml/model"
    assert parse([], {"HF_MODEL_ID": "a/b"}, "/opt/ml/model")[0].model_id == "a/b"


def test_every_variable_of_tgi_s_launcher_is_honoured_or_listed():
    launcher = """
        API_KEY CORS_ALLOW_ORIGIN CUDA_GRAPHS CUDA_MEMORY_FRACTION DISABLE_CUSTOM_KERNELS DISABLE_GRAMMAR_SUPPORT DTYPE
        ENABLE_PREFILL_LOGPROBS GRACEFUL_TERMINATION_TIMEOUT HOSTNAME HUGGINGFACE_HUB_CACHE JSON_OUTPUT KV_CACHE_DTYPE
        LORA_ADAPTERS MASTER_ADDR MASTER_PORT MAX_BATCH_PREFILL_TOKENS MAX_BATCH_SIZE MAX_BATCH_TOTAL_TOKENS MAX_BEST_OF
        MAX_CLIENT_BATCH_SIZE MAX_CONCURRENT_REQUESTS MAX_INPUT_LENGTH MAX_INPUT_TOKENS MAX_STOP_SEQUENCES
        MAX_TOP_N_TOKENS MAX_TOTAL_TOKENS MAX_WAITING_TOKENS MODEL_ID NGROK NGROK_AUTHTOKEN NGROK_EDGE NUM_SHARD
        OTLP_ENDPOINT OTLP_SERVICE_NAME PAYLOAD_LIMIT PORT PROMETHEUS_PORT QUANTIZE REVISION ROPE_FACTOR ROPE_SCALING
        SHARDED SHARD_UDS_PATH SPECULATE TOKENIZER_CONFIG_PATH TRUST_REMOTE_CODE USAGE_STATS VALIDATION_WORKERS
        WAITING_SERVED_RATIO WATERMARK_DELTA WATERMARK_GAMMA WEIGHTS_CACHE_OVERRIDE
    """
    known = [*WITHOUT_EFFECT, *(each for name in SPECS for each in variables(name))]
    assert [name for name in launcher.split() if known.count(name) != 1] == []


def test_http_workers_scale_with_the_cores():
    assert [count_workers(cores) for cores in (1, 2, 8, 12, 96)] == [2, 2, 4, 6, 8]


def test_sagemakers_stand_in_for_an_empty_variable_is_unset():
    names = ("QUANTIZE", "MAX_TOTAL_TOKENS", "HF_MODEL_ID", "LORA_ADAPTERS", "API_KEY", "HF_TOKEN", "HF_ENDPOINT")
    environment = dict.fromkeys(names, "__MAEVE_EMPTY_STRING_PLACEHOLDER__")
    assert read(**environment) == read()
    assert hub_token(environment) is None
    environment["KEPT"] = "1"
    drop_placeholders(environment)
    assert environment == {"KEPT": "1"}
