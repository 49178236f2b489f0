"""The two wire formats of AWS's Large Model Inference (LMI) container. `--lmi-format` puts one on `/invocations`."""
