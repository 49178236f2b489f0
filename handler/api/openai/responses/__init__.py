"""OpenAI's Responses API. `body.py` and `items.py` read a request, and `dialect.py` answers with `reply.py`."""
