"""The HTTP APIs. A module here declares its routes in a `ROUTES` list, and `routes.py` finds it.

A dialect is one wire format for generation, such as TGI's or OpenAI's chat. `base.py` says what it must provide.
"""
