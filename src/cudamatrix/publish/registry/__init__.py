"""Prebuilt images: publishing them in a registry, fetching them, and taking them to hosts without Docker."""
