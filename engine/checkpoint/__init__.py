"""Finds, downloads and describes a model. Nothing here imports torch, so `deploy` calls it too.

A load goes through these in order:

1. `resolve.locate` turns a model id into a local folder that holds all but the weights. For a LoRA adapter,
   `fine_tune` finds its base.
2. `description.read` describes the model or refuses it, with `hf_config` and `quantization_config`, or with `gguf`.
3. `description.fetch_weights` fetches the weight files, and sizes the model by their headers.
4. `identity.record` takes their checksums, so that every later engine loads the same bytes.
"""
