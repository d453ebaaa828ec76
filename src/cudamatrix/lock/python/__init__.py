"""The layers that come from Python packages. layers.py is the entry, and calls the others in order."""
