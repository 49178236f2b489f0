"""The settings of LMI and of AWS's vLLM image, read as Mainstay's. `translation.py` is the way in."""
