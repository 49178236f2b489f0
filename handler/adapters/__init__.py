"""LoRA adapters in an HTTP worker: which one a request asks for, and reading and proving one that is registered."""
