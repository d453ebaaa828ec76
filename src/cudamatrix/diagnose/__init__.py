"""Diagnose a host or a pasted error, and find the images that fit a host."""
