"""Describes a GGUF model in our own types, as `engine.checkpoint.hf_config` does one that transformers wrote."""
