"""Describes a GGUF model in our own types, as `container.checkpoint` does one that transformers wrote."""
