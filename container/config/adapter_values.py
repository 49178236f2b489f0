"""Parsers for the settings of LoRA adapters. Each raises `ValueError` with the rule that was broken."""

import os
import re

from mainstay.handler.protocol.config import BASE_ALIAS, NamedAdapter

_ENTRY = re.compile(r"(?P<name>[^=@]+?)\s*(=\s*(?P<source>[^@]+?))?\s*(@\s*(?P<revision>[^@]+))?")


def adapters(text: str) -> tuple[NamedAdapter, ...]:
    """Parse TGI's LORA_ADAPTERS. An entry with no `=` is both the name and the source."""
    named: dict[str, NamedAdapter] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        if not (parts := _ENTRY.fullmatch(entry)) or not entry.isprintable():
            raise ValueError("entries such as owner/name, NAME=SOURCE or NAME=owner/name@REVISION, with commas between")
        adapter = NamedAdapter(parts["name"], parts["source"] or parts["name"], parts["revision"])
        if adapter.name == BASE_ALIAS:
            raise ValueError(f"without the name {BASE_ALIAS}, which stands for the base model")
        if named.setdefault(adapter.name, adapter) != adapter:
            raise ValueError(f"a list that gives the name {adapter.name} to only one adapter")
    return tuple(named.values())


def folders(text: str) -> tuple[str, ...]:
    """Parse a list of folders. They are made absolute, since the workers have no working directory."""
    names = filter(None, map(str.strip, text.split(",")))
    if not (paths := tuple(os.path.abspath(os.path.expanduser(name)) for name in names)):  # noqa: PTH100, PTH111
        raise ValueError("folders, with commas between them")
    return paths
