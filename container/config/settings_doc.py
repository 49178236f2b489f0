"""Prints docs/settings.md: `make settings-doc`."""

from collections.abc import Iterable

from mainstay.container.config.arguments import SPECS, default_text, flag, variables
from mainstay.container.config.other_servers import options, sources
from mainstay.container.config.settings import WITHOUT_EFFECT

_PAGE = """\
# Settings

<!-- Made from container/config/settings.py and other_servers/options.py by `make settings-doc`. -->

`mainstay serve` takes each setting as a flag or a variable. A flag wins over its variables, and a variable over those
listed after it; a variable's old spelling must agree with its new one. An empty variable counts as unset, as does
the `__MAEVE_EMPTY_STRING_PLACEHOLDER__` that SageMaker may put in its place. Spaces around a value are dropped. A
switch takes `true`, `false`, `1`, `0`, `yes`, `no`, `on` or `off`, in any case. A wrong setting ends the start with one
line that names it.

| Flag | Variables | Default | Meaning |
|---|---|---|---|
{rows}

The Hub token comes from `HF_TOKEN`, `HF_API_TOKEN` or `HUGGING_FACE_HUB_TOKEN`. `HF_HUB_OFFLINE=1` serves from the
cache. A `HOSTNAME` variable that is not an IP address, as Docker sets it, is passed over. Only Triton's compiled
kernels go under `TMPDIR`. [The image](image.md#run) has defaults of its own for the port and the cache.

## TGI settings without effect

These are accepted as flags or variables and named once in the log, as is any unknown `MAINSTAY_` variable:
{without_effect}.

## LMI and vLLM

A name such as `max_model_len` stands for `option.max_model_len` in `serving.properties`, `OPTION_MAX_MODEL_LEN` and
`SM_VLLM_MAX_MODEL_LEN`. A name that is not below stops the start. [Moving from LMI or vLLM](from-lmi.md#settings) says
which wins.

| Options | Become | Note |
|---|---|---|
{honoured}
| {of_wire_format} | `--lmi-format` | See [the formats](from-lmi.md#which-format) |

Beside a server's own variables, these count too: {plain_variables}.
So do {web_server}, as keys without `option.` or as `SERVING_`
variables. Other such keys, and other `SERVING_` and `VLLM_` variables, are logged as having no effect.

| Options that stop the start | Unless they are | Because |
|---|---|---|
{refused}

These are accepted, and named once in the log: {options_without_effect}.
"""


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    rows = []
    for name, spec in SPECS.items():
        shown = f"`{default.lower()}`" if (default := default_text(name)) else ""
        rows.append(f"| `{flag(name)}` | {_listed(variables(name))} | {shown} | {spec.help} |")
    honoured = [f"| {_listed(row.names.split())} | `{flag(row.setting)}` | {row.note} |" for row in options.HONOURED]
    refused = [f"| {_listed(row.names.split())} | {_listed(row.harmless)} | {row.reason} |" for row in options.REFUSED]
    return _PAGE.format(
        rows="\n".join(rows),
        without_effect=_listed(WITHOUT_EFFECT),
        honoured="\n".join(honoured),
        of_wire_format=_listed(options.OF_WIRE_FORMAT),
        plain_variables=_listed(name for names in sources.PLAIN_VARIABLES.values() for name in names),
        web_server=_listed(sources.WEB_SERVER_OPTIONS),
        refused="\n".join(refused),
        options_without_effect=_listed(options.WITHOUT_EFFECT),
    )


if __name__ == "__main__":
    print(page(), end="")
