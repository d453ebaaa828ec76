"""Debian, conda-forge and Python indexes: a resolver for each, and the URLs of its files."""
