"""Mainstay, an LLM endpoint that heals itself. This is the one name that an install adds.

Its four subpackages are the folders at the top of the repository. pyproject.toml maps them here for a build, and the
links beside this file do the same for mypy, the import linter and editors.
"""

VERSION = "0.2.0"  # not read from the package's metadata, since the GPU kit runs without an install
