"""Prove from its binaries, without running them, that a file, wheel, folder or image works on a GPU."""
