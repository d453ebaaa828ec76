"""A machine's GPUs and driver: from nvidia-smi's saved output, or from this host."""
