"""LoRA adapters on a rank's device. `engine.core.adapter_slots` decides which of them are there."""
