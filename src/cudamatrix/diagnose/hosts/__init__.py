"""Read a machine's GPUs and driver from saved nvidia-smi output, or from this host."""
