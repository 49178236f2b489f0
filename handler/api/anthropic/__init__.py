"""Anthropic's Messages API. `body.py` and `content.py` read a request, and `messages.py` answers with `reply.py`."""
