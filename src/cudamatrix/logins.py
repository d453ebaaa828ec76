"""Logins in URLs: filling them in from the environment, and keeping them out of all that we print or store."""

import os
import re

from cudamatrix.errors import InputError


def without_secrets(text: str) -> str:
    """Remove the login from each URL in the text: all up to its last @ before the host, and conda's tokens."""
    return re.sub(r"(?<=://)(?:[^/\s]+|[^/\s:@]+:(?!\d+/)[^\s@]*)@|(?<=/)t/[\w-]{12,}/", "", text)


def expand_variables(url: str) -> str:
    """Replace each ${NAME}, as pip does."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"The URL {without_secrets(url)} needs the environment variable {match[1]}. Set it.")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", value, url)
