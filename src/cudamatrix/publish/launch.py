"""What `cudamatrix run` needs to know of this host and of the image, in order to start it."""

import os
import shutil
import sys
from pathlib import Path, PurePosixPath

from cudamatrix.console import note
from cudamatrix.errors import FailedError, HostError
from cudamatrix.image.build.builder import require_built
from cudamatrix.image.build.plan import Plan
from cudamatrix.image.engine import Engine, connect
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.publish.run_lines import RUNTIMES, Launch, run_command

# The first of these that hides none of the image's files gets the user's folder.
_MOUNT_POINTS = ("/work", "/workspace", "/mnt/work", "/mnt/cudamatrix-work")
# Linux's NVIDIA driver, and WSL's.
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg")


def command_for(matrix: Matrix, row: Row, runtime: str | None, command: list[str], *, only_print: bool) -> list[str]:
    """Return the runtime's command line. With `only_print`, a missing engine or image is no error."""
    engine = _engine(needed=not only_print and runtime in (None, "docker") and shutil.which("docker") is not None)
    runtime = runtime or _default_runtime(engine)
    if engine:
        try:
            _require_current(engine, matrix, row)
        except FailedError as error:
            if not only_print:
                raise
            note(f"warning: {error}")
            engine = None
    starts_service = not command and bool(row.entrypoint or row.cmd)
    mount_point = _mount_point(row, engine)
    launch = Launch(
        image=_image(row, runtime, engine, must_exist=not only_print),
        command=None if starts_service else command or ["bash"],
        folder=Path.cwd(),
        mount_point=mount_point,
        # A service finds its own files from its workdir.
        workdir=row.workdir if starts_service and row.workdir else mount_point,
        # Under rootless Docker, the container's root is the user.
        user=(0, 0) if runtime == "docker" and engine and engine.is_rootless else (os.getuid(), os.getgid()),
        ports=row.ports,
        gpu_mode=_gpu_mode(row, engine if runtime == "docker" else None),
        tty=sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty(),
    )
    return run_command(runtime, launch)


def _engine(*, needed: bool) -> Engine | None:
    try:
        return connect()
    except HostError:
        if needed:
            raise
        return None


def _default_runtime(engine: Engine | None) -> str:
    preferred = ["podman"] if engine and engine.is_podman else []
    return next(filter(shutil.which, [*preferred, *RUNTIMES]), "docker")


def _require_current(engine: Engine, matrix: Matrix, row: Row) -> None:
    try:
        lock = LockStore(matrix).current(row)
    except FailedError:
        state = "was built from other inputs" if engine.inspect(row.tag) else "is not built"
        raise FailedError(f"{row.id} {state}. Run `cudamatrix build {row.id}`.") from None
    require_built(engine, Plan.of(matrix, row, lock))


def _image(row: Row, runtime: str, engine: Engine | None, *, must_exist: bool) -> str:
    """Return the image as the runtime names it. Podman and Apptainer can take it out of Docker."""
    if runtime == "docker" or (runtime == "podman" and (engine is None or engine.is_podman)):
        return row.tag
    sif = Path(f"{row.id}.sif").absolute()
    if engine is None and sif.is_file():
        return str(sif)
    if engine is None and must_exist:
        raise HostError(
            f"No engine answers, and there is no {sif}.",
            remedy=f"Make that file with `cudamatrix export {row.id}`, on a machine that has built the image.",
        )
    return f"docker-daemon:{row.tag}"


def _mount_point(row: Row, engine: Engine | None) -> str:
    own = [PurePosixPath(path) for path in (*row.copy.values(), row.workdir) if path]
    taken = {str(folder) for path in own for folder in (path, *path.parents)}
    if engine and (row.run or row.base or PurePosixPath("/") in own):
        taken |= set(engine.folders_among(row.tag, _MOUNT_POINTS))
    return next((point for point in _MOUNT_POINTS if point not in taken), _MOUNT_POINTS[-1])


def host_has_gpu() -> bool:
    return any(map(os.path.exists, _GPU_DEVICES)) or shutil.which("nvidia-smi") is not None


def _gpu_mode(row: Row, engine: Engine | None) -> str | None:
    """Return how the GPUs get into the container, or say why they do not. Only a try tells what an engine accepts."""
    if not host_has_gpu():
        note(f"{row.id}: this host has no NVIDIA GPU, so the container runs without one.")
        return None
    if engine is None:
        return "--gpus"
    with engine.container(row.tag, gpus=True) as trial:
        if trial.gpu_mode is None:
            cause = "driver-too-old" if trial.driver_too_old else "gpu-not-passed"
            first = f"{row.id}: no GPU could be passed in, so the container runs without one [{cause}]"
            note("\n  ".join([first, *trial.gpu_errors, f"Run `cudamatrix explain {cause}`."]))
        return trial.gpu_mode
