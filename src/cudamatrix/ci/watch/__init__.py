"""Releases newer than the matrix: find them, propose rows, try those, and say what changed."""
