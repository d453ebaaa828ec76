"""The `pick` command: list the images that fit a machine, best first."""
