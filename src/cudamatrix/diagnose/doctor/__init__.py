"""From a pasted error, or from this host, to its cause and an image that works."""
