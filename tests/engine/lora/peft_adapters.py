"""Adapters written by peft, and peft's own answers to compare ours with."""

import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from mainstay.engine.protocol.adapter import CONFIG_FILE, WEIGHT_FILES, Adapter, digest_of
from tests.engine.checkpoints import Oracle


def write_adapter(base, folder, seed=0, spread=0.2, prepare=lambda net: None, as_pickle=False, net=None, **config):
    """Have peft save an adapter for the checkpoint in `base`, with all that it would train moved at random."""
    net = net or Oracle(base).net
    prepare(net)
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(net, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config))
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) * (spread / 4 if "lora_" not in name else spread)
        adapted.save_pretrained(folder, safe_serialization=not as_pickle)
    return Path(folder)


class PeftOracle(Oracle):
    def __init__(self, base, adapter, prepare=lambda net: None):
        super().__init__(base)
        prepare(self.net)
        with warnings.catch_warnings(action="ignore"):
            self.net = PeftModel.from_pretrained(self.net, adapter).get_base_model()


def stored(folder, **fields):
    """Copy an adapter's files end to end, as the server does, and return how a request names them."""
    contents = {name: (folder / name).read_bytes() for name in (CONFIG_FILE, *WEIGHT_FILES) if (folder / name).exists()}
    files = {}
    with (folder / "store").open("wb") as store:
        for name, data in contents.items():
            files[name] = (store.tell(), len(data))
            store.write(data)
    return Adapter(digest_of({name: [data] for name, data in contents.items()}), store.name, files, **fields)
