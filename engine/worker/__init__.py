"""Runs the scheduler's batches on a device: start-up, the model runner, CUDA graphs and memory profiling."""
