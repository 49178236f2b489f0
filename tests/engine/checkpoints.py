"""Checkpoints written by transformers, and transformers' own answers to compare ours with."""

import copy
import time
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mainstay.engine.checkpoint import hf_config, quantization_config
from mainstay.engine.core.adapter_slots import AdapterSlots
from mainstay.engine.core.engine import Engine
from mainstay.engine.core.image_queue import ImageQueue
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.speculation import Speculator
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels import matmul
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.loader import readers, weights
from mainstay.engine.lora.slots import AdapterLimits
from mainstay.engine.models import families
from mainstay.engine.models.transformers.fit import fit
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.vision.encoding import TowerEncoding
from mainstay.engine.worker.model_runner import ModelRunner
from mainstay.engine.worker.worker import Worker, WorkerConfig

CPU = Hardware(torch.device("cpu"), torch.float32)
ONLY_RANK = TensorParallelRank()


def save_tiny(folder, max_shard_size="1GB", family="llama", **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 300} | changes
    if family == "phi3":  # whose own ids lie past this vocabulary
        sizes = {"pad_token_id": None, "eos_token_id": 2} | sizes
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
        sizes = {"text_config": sizes, "vision_config": vision | {"image_size": 32}, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    net = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(sizes)))
    for name, parameter in net.named_parameters():  # norms of 1 and biases of 0 would hide a mistake
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    net.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


class Oracle:
    def __init__(self, folder):
        self.net = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if self.net.config.model_type == "gemma2":  # the default leaves out the cap on scores
            self.net.set_attn_implementation("eager")

    def greedy(self, prompt, tokens, **options):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None} | options
        return self.net.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()

    @torch.inference_mode()
    def logprobs(self, ids):
        return self.net(torch.tensor([ids])).logits[0].log_softmax(-1)

    def scores(self, ids):
        return self.logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist()


def source(folder, quantize=None):
    form = quantization_config.choose(quantize, quantization_config.read(folder))
    return readers.open_files([str(file) for file in folder.glob("*.safetensors")], form)


def read(config, checkpoint, rank=ONLY_RANK):
    """The model with its weights in host memory, as the standby keeps it for a GPU."""
    model = weights.build(config, rank)
    list(weights.read(model, checkpoint))
    return model


def on_device(model, hardware=CPU, pack=matmul.packed):
    return weights.to_device(model, model.children().values(), hardware, pack=pack)


def config_of(folder, world_size=1, model_impl="auto"):
    config = families.describe(hf_config.read_config(folder), model_impl)
    return config if config.is_native else fit(config, world_size)


def load(folder, dtype=torch.float32, pack=matmul.packed, quantize=None):
    return on_device(read(config_of(folder), source(folder, quantize)), Hardware(torch.device("cpu"), dtype), pack)


@torch.inference_mode()
def fill_cache(attention, value):
    for tensor in attention.cache.tensors():
        tensor.fill_(value)


@torch.inference_mode()
def fill_worker(worker, value):
    """Fill all the pages and all the state slots."""
    for group in worker.layer_groups:
        fill_cache(group.back_end, value)
    for tensor in worker.states.layers.values() if worker.states else ():
        tensor.fill_(value)


class PatientLoader:
    """Waits for each load, so that a test's steps are the same on every machine."""

    def __init__(self, worker):
        self.load_adapter = worker.load_adapter
        self.unload_adapter = worker.unload_adapter
        self._finish = worker.finish_adapter

    def finish_adapter(self):
        while not (result := self._finish()):
            time.sleep(0.002)
        return result


def real_engine(
    model,
    pages=64,
    page_tokens=32,
    step_tokens=256,
    back_end=None,
    overlap=False,
    speculate=0,
    loras=0,
    vocab_size=None,
    **kernels,
):
    """`kernels` are further fields of `WorkerConfig`, among them `state_slots`, which is by default twice `pages`."""
    back_end = back_end or ("native" if model.hardware.has_native and page_tokens == 32 else "in-place")
    vocab_size = vocab_size or model.config.vocab_size
    limits = AdapterLimits(loras, 128, vocab_size) if loras else None
    worker = Worker(model, TensorParallelGroup(), 64, lambda: None, adapter_limits=limits)
    worker.open(WorkerConfig(back_end, page_tokens, pages, **{"longest_context": pages * page_tokens} | kernels))
    fill_worker(worker, torch.nan)  # so that reading a slot that was never written cannot go unseen
    kv_cache = KVCacheManager(worker.cache_config, long_rope_after=model.config.long_rope_after)
    scheduler = Scheduler(kv_cache, step_tokens, 64, model.config.two_way_tokens)
    engine = Engine(
        scheduler,
        ModelRunner(worker, vocab_size),
        Heartbeat(Heartbeat.blank(64)),
        RestartState(),
        time.monotonic,
        overlap=overlap,
        speculator=Speculator(scheduler, speculate, 16) if speculate else None,
        adapter_slots=AdapterSlots(PatientLoader(worker), loras, 1 << 30) if loras else None,
        images=ImageQueue(partial(TowerEncoding, model.tower, model.hardware, lambda: None)) if model.tower else None,
    )
    engine.connect(0)
    return engine
