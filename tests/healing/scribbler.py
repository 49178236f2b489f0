"""An engine that writes where it should not, and dies of it. The file `scribble` says where, and on which rank."""

import ctypes
import os
import signal
from pathlib import Path

import torch

from mainstay.engine.kv_cache.journal import Journal
from mainstay.engine.worker.worker import Worker


def noise(tensor):
    tensor.view(torch.uint8).random_(256)


def scribble(target, worker, batch, journal):
    cache = worker.attention.cache
    live = sorted({page for span in batch.spans for page in span.pages})
    if target == "pages":
        for tensor in cache.tensors():
            for page in live:
                tensor[page].neg_()  # still finite, so nothing but a checksum shows it
    elif target == "states":
        for tensor in worker.states.layers.values():
            tensor.neg_()
    elif target == "one bit":
        cache.layers[-1][0][batch.spans[-1].pages[1]].view(torch.uint8).flatten()[3] ^= 0x40
    elif target == "swapped pages":
        for tensor in cache.tensors():
            tensor[live] = tensor[live].roll(1, 0)
    elif target == "free pages":
        for tensor in cache.tensors():
            tensor[[page for page in range(len(tensor)) if page not in live]] = torch.nan
    elif target == "journal":
        noise(torch.frombuffer(journal.buffer, dtype=torch.uint8))
    elif target == "swapped names":
        names = torch.frombuffer(journal._names, dtype=torch.uint8).view(-1, 16)
        names[live] = names[live].roll(1, 0)
    elif target == "half a step":  # its slots are written in every layer, but with what the step never computed
        worker._run_model(batch._replace(tokens=[7] * len(batch.tokens)))
    elif target == "weights":
        ctypes.memset(worker.model.final_norm.weight.data_ptr(), 0, 64)


def install():
    forward, open_journal, journals = Worker.forward, Journal.open, [None]
    order = Path(os.environ["FAULTS"], "scribble")

    def remembering_open(*arguments):
        journals.append(open_journal(*arguments))
        return journals[-1]

    def scribbling_forward(worker, batch):
        rank, *targets = order.read_text().split(",") if order.exists() else [None]
        if rank == str(worker.model.rank.rank):
            order.unlink()
            with torch.inference_mode():
                for target in targets:
                    scribble(target, worker, batch, journals[-1])
            os.kill(os.getpid(), signal.SIGABRT)
        return forward(worker, batch)

    Worker.forward, Journal.open = scribbling_forward, remembering_open
