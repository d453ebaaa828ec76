"""The init of a container that `run` starts.

As process 1, a program would ignore SIGTERM and SIGINT. An init takes that place instead.
"""

import shutil
from importlib.metadata import files
from pathlib import Path

from cudamatrix.console import note

# With the variable, Docker's init also passes signals on to a shell's children.
ENGINES_INIT = ("--init", "--env", "TINI_KILL_PROCESS_GROUP=1")
# Where Podman looks for its helper programs, besides PATH.
_PODMAN_HELPERS = (
    "/usr/libexec/podman:/usr/lib/podman:/usr/local/libexec/podman:/usr/local/lib/podman"
)


def podman_init(*, emulated: bool) -> list[str]:
    """Distributions only recommend Podman's own init, catatonit. dumb-init stands in for it."""
    if shutil.which("catatonit") or shutil.which("catatonit", path=_PODMAN_HELPERS):
        return list(ENGINES_INIT)
    # dumb-init loads the image's C library, which must be for this host's processor.
    if emulated:
        note("warning: install catatonit, or else SIGTERM may not stop an emulated program.")
        return []
    (program,) = (file for file in files("dumb-init") or () if file.name == "dumb-init")
    return ["--init", "--init-path", str(Path(program.locate()).resolve())]
