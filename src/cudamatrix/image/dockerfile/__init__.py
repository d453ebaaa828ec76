"""Read a Dockerfile as Docker does, or refuse a part of it by name."""
