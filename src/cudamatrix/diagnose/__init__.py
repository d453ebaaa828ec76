"""From a host or a pasted error to its causes, and to the images that fit."""
