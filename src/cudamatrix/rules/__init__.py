"""Compatibility rules for CUDA, drivers, GPUs and packages, shared by all commands, and the facts behind them."""
