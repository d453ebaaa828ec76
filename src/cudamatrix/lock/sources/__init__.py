"""The places that packages come from: how to resolve against each, and where its files are."""
