"""From a lock to an image. This is the only package that talks to a container engine."""
