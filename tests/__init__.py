import os
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Triton reads this as it is imported, which transformers may be the first to do.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")
