"""The installer: from locked files to the tar archives that a Dockerfile ADDs. No package's code runs here.

It streams from archive to archive and never unpacks on the host, so neither the host's umask nor its file system
can reach an image, and no archive can write outside its folder.
"""

# An input of every image. Raise it whenever the same files would give other bytes; tests/test_install.py notices.
INSTALLER_VERSION = 1

# 2000-01-01. Zip files, and so wheels built in the image, cannot go below 1980.
EPOCH = 946684800

# The date of each layer's files. Some storage drivers leave a file out of a layer if its size and date are those of
# the file that it replaces, so no two layers have the same. The row's commands count on from `run`.
_LAYERS = "base python cuda torch common common-caches compiler nvcc apt packages packages-caches build sdist copy run"
MTIMES = {name: EPOCH + number for number, name in enumerate(_LAYERS.split())}

PREFIX = "/opt/python"
CUDA_HOME = "/opt/cuda"
