"""The `watch` command: find releases newer than the matrix, propose rows for them, and try those rows."""
