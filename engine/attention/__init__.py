"""Attention over the paged KV cache: one interface in `base`, several back ends, and a reference."""
