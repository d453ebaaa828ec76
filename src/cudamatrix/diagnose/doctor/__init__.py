"""The `doctor` command: find the cause of a pasted error or of a fault on this host, and name an image that works."""
