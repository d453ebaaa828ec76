"""Push images to a container registry, and pull them from it."""
