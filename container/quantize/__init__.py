"""`mainstay quantize`, which makes an AWQ checkpoint. Nothing that serves imports it."""
