"""From a row to pinned files on disk: resolve its packages, write the lock, and download them."""
