"""From a Dockerfile and its inputs to an image in the engine."""
