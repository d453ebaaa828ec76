"""The command line of `cudamatrix run`: an image with the user's GPUs, name, home and code."""

import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cudamatrix.console import note
from cudamatrix.errors import FailedError, HostError, InputError
from cudamatrix.image.apptainer import converted_labels, keep_sif, kept_sif, kept_sifs
from cudamatrix.image.built import load_image
from cudamatrix.image.emulation import is_emulated, require_runnable
from cudamatrix.image.engine import RUNTIMES, Engine, connect, connect_podman, engine_if_any
from cudamatrix.image.failures import DRIVER_TRIAL, HostGpus, driver_too_old, not_passed
from cudamatrix.image.tags import tag_for, tags_of
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.programs import run_program
from cudamatrix.run.code_mounts import CodeMounts
from cudamatrix.run.commands import (
    GPU_MODES,
    NO_SELINUX,
    OWN_PYTHON,
    SHARED_MEMORY,
    apptainer_variables,
    mount_options,
    program_of,
    start_command,
)
from cudamatrix.run.home import home_for, shipped_home
from cudamatrix.run.init_process import ENGINES_INIT, podman_init
from cudamatrix.run.options import Mount, RunOptions, read_env_file
from cudamatrix.run.ports import PublishedPort, is_port_taken, port_options
from cudamatrix.run.runnable import Runnable, find_runnable, last_plan

log = logging.getLogger(__name__)

# The first of these that hides none of the image's files gets the user's folder.
_MOUNT_POINTS = ("/work", "/workspace", "/mnt/work", "/mnt/cudamatrix-work")
_JUPYTER_PORT = "8888/tcp"


class Launch(NamedTuple):
    command: list[str]
    mounts: list[Mount]
    # For the runtime's own process.
    environment: dict[str, str]


class Launcher:
    """Brings an image to a runtime. With `only_print`, a missing engine or image only warns."""

    def __init__(self, runtime: str | None, *, only_print: bool) -> None:
        self.only_print = only_print
        choices = [runtime] if runtime else RUNTIMES
        installed = [name for name in choices if shutil.which(program_of(name))]
        # Podman and Apptainer can do without an engine that answers.
        self.engine = connect() if installed == ["docker"] and not only_print else engine_if_any()
        self.runtime = runtime or _choose_runtime(self.engine, installed)
        self.is_installed = self.runtime in installed
        if only_print and not self.is_installed:
            note(f"warning: `{self.runtime}` is not installed on this host.")
        log.debug("chose %s among %s", self.runtime, installed)

    @property
    def is_remote(self) -> bool:
        """Whether the container starts on another host, which has none of this one's folders."""
        return self.runtime == "docker" and self.engine is not None and not self.engine.is_local

    def find(self, matrix: Matrix, row: Row, *, as_shipped: bool) -> Runnable:
        if self.engine:
            with self._warning_if_printing(FailedError):
                return find_runnable(self.engine, matrix, row, as_shipped=as_shipped)
        return Runnable(matrix, row, last_plan(matrix, row))

    def prepare(self, found: Runnable, asked: RunOptions, gpus: HostGpus | None) -> Launch:
        """Without words, start the image's service or a shell. Options go to its entrypoint."""
        row, words = found.row, asked.words
        is_service = bool(row.entrypoint or row.cmd)
        if words:
            is_service = words[0].startswith("-")
            if is_service and not _has_entrypoint(found):
                raise InputError(
                    f"{row.id} has no `entrypoint` that could take {words[0]}.",
                    remedy=f"Name the program first: cudamatrix run {row.id} -- PROGRAM {words[0]}",
                )
        elif not is_service:
            words = ["bash"]

        image = self._image_name(found)
        emulated = found.engine is not None and is_emulated(found.engine, row.processor)
        mounts: list[Mount] = []
        variables: dict[str, str] = {}
        workdir = None
        if not asked.as_shipped:
            workdir = _mount_point(found)
            mounts = [Mount(Path.cwd(), workdir), *self._code_mounts(found, image, workdir)]
            home, variables = self._home(found)
            mounts += home
        # A service finds its own files from its workdir.
        if row.workdir and (is_service or asked.as_shipped):
            workdir = row.workdir
        if self.runtime == "apptainer":
            # It would also mount this folder under its own path, which could hide an image's files.
            left_out = "cwd,home" if asked.as_shipped else "cwd"
            options = [*OWN_PYTHON, "--no-mount", left_out]
            if asked.as_shipped:
                own = found.image.environment if found.image else row.env
                mounts, home_path = shipped_home(found.matrix, own)
                options += ["--home", home_path]
        else:
            options = self._engine_options(found, as_shipped=asked.as_shipped, emulated=emulated)

        gpu_mode = None
        if found.engine and emulated:
            require_runnable(found.engine, row.processor)
            if self.runtime != "apptainer":
                options.append(f"--platform={row.processor.platform}")
            note(f"{row.id}: it runs in an emulator of {row.processor.title}, and so gets no GPU")
        elif gpus:
            gpu_mode = GPU_MODES[self.runtime]
            with self._warning_if_printing(HostError):
                _require_driver(found, gpus)
                gpu_mode = self._try_gpus(found, gpus, image, options)

        # A trial gets none of what follows. Without the mounts, the working folder may not exist.
        # The variables may be secrets, and a trial's command is logged.
        options += self._workdir_options(workdir)
        mounts = _with_volumes(mounts, asked.volumes)
        options += [word for mount in mounts for word in mount_options(self.runtime, mount)]
        more, environment = self._variable_options(asked, variables)
        options += more
        if self.runtime != "apptainer":
            options += port_options(row, _with_jupyter(asked))
            is_terminal = sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()
            options.append("-it" if is_terminal else "-i")
        elif asked.publish:
            note(f"{row.id}: Apptainer shares the host's network, so --publish has no effect.")
        command = start_command(
            self.runtime,
            image,
            options,
            words,
            gpu_mode=gpu_mode,
            devices=asked.gpus,
            use_entrypoint=is_service,
        )
        return Launch(command, mounts, environment)

    @contextmanager
    def _warning_if_printing(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            if not self.only_print:
                raise
            note(f"warning: {error}")

    def _code_mounts(self, found: Runnable, image: str, mount_point: str) -> list[Mount]:
        if found.plan is None or not found.plan.code.places:
            return []
        labels = found.image.labels if found.image else {}
        if found.image is None and self.is_installed and image.endswith(".sif"):
            labels = converted_labels(Path(image))
        code = CodeMounts(found.plan, labels, found.engine, found.tag)
        return code.find(Path.cwd().resolve(), mount_point)

    def _home(self, found: Runnable) -> tuple[list[Mount], dict[str, str]]:
        """Apptainer gives the user their own name and home by itself."""
        engine, image = found.engine, found.image
        if self.runtime == "apptainer" or not (engine and image):
            return [], {}
        return home_for(engine, found.matrix, image, self._ids(found))

    def _ids(self, found: Runnable) -> tuple[int, int]:
        # Under rootless Docker, the container's root is the user.
        if self.runtime == "docker" and found.engine and found.engine.is_rootless:
            return 0, 0
        return os.getuid(), os.getgid()

    def _variable_options(
        self, asked: RunOptions, ours: dict[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """Return the options, and what keeps the values of a file off Apptainer's command line."""
        in_files: dict[str, str] = {}
        for path in asked.env_files:
            in_files.update(line.partition("=")[::2] for line in read_env_file(path) if "=" in line)
        files = [word for path in asked.env_files for word in ("--env-file", str(path.absolute()))]
        if self.runtime != "apptainer":
            variables = [f"{name}={ours[name]}" for name in ours if name not in in_files]
            pairs = (("--env", variable) for variable in (*variables, *asked.env))
            return [*files, *(word for pair in pairs for word in pair)], {}
        if self.only_print:
            return [*files, *apptainer_variables(asked.env)], {}
        prefix = f"{program_of('apptainer').upper()}ENV_"
        environment = {prefix + name: value for name, value in in_files.items()}
        no_eval = ["--no-eval"] if environment else []
        return [*no_eval, *apptainer_variables(asked.env)], environment

    def _workdir_options(self, workdir: str | None) -> list[str]:
        if self.runtime == "apptainer":
            return ["--pwd", workdir or "/"]
        return ["--workdir", workdir] if workdir else []

    def _engine_options(self, found: Runnable, *, as_shipped: bool, emulated: bool) -> list[str]:
        options = [SHARED_MEMORY]
        if self.runtime == "podman":
            options += NO_SELINUX
            if os.getuid() != 0 and not as_shipped:
                options.append("--userns=keep-id")
        if self.runtime == "podman" and self.is_installed:
            options += podman_init(emulated=emulated)
        else:
            options += ENGINES_INIT
        if not as_shipped:
            options += ["--user", "{}:{}".format(*self._ids(found))]
        return options

    def _image_name(self, found: Runnable) -> str:
        """Name the image as the runtime does. Podman and Apptainer may need a copy of Docker's."""
        matrix, row, engine, image = found.matrix, found.row, found.engine, found.image
        tag = found.tag
        if self.only_print and image and matrix.is_pulled:
            # The row's tags go to the next release that is pulled.
            tag = found.reference or image.reference
        elif self.only_print:
            tag = tags_of(matrix, row, dev=found.is_dev)[0]
            if engine and image:
                tag = tag_for(engine, image.reference, matrix, row, dev=found.is_dev)
        is_in_docker = engine and not engine.is_podman
        if self.runtime == "docker" or (self.runtime == "podman" and not is_in_docker):
            return tag
        if image is None:
            exported = Path(f"{row.id}.sif").absolute()
            for path in (exported, *kept_sifs(matrix, row)):
                if path.is_file():
                    return str(path)
            if not self.only_print:
                raise HostError(
                    f"No engine answers, and there is no {exported}. Make that file with "
                    f"`cudamatrix export {row.id}`, on a machine that has built the image."
                )
        if found.plan and image and self.runtime == "apptainer":
            kept = kept_sif(found.plan, image.image_id)
            if kept.is_file():
                return str(kept)
        if found.plan and image and self.is_installed and not self.only_print:
            if self.runtime == "apptainer":
                return str(keep_sif(found.plan, image))
            load_image(connect_podman(), found.plan, image)
            return tag
        return f"docker://{image.reference}" if image and not engine else f"docker-daemon:{tag}"

    def _try_gpus(
        self, found: Runnable, gpus: HostGpus, image: str, options: Sequence[str]
    ) -> str | None:
        """Find out how the GPUs get in. Only a trial tells: a runtime may drop them silently."""
        usual = GPU_MODES[self.runtime]
        if self.runtime == "docker" and found.engine:
            with found.engine.container(image, gpus=True) as trial:
                if not found.engine.is_local:
                    return trial.gpu_mode
                if trial.gpu_mode and found.engine.execute(trial.id, DRIVER_TRIAL)[0] == 0:
                    return trial.gpu_mode
            errors = trial.gpu_errors
        elif self.only_print or not self.is_installed:
            return usual
        else:
            command = partial(start_command, self.runtime, image, options)
            done = run_program(command(DRIVER_TRIAL, gpu_mode=usual), timeout=None)
            # If it does not start without the GPU either, the runtime itself will say why.
            if done.returncode == 0 or run_program(command(["true"], gpu_mode=None)).returncode:
                return usual
            errors = done.stderr.strip().splitlines()[-1:]
        finding = not_passed(self.runtime, gpus, errors)
        raise HostError(finding.to_text(), [finding])


def _choose_runtime(engine: Engine | None, installed: Sequence[str]) -> str:
    """Prefer the program of the engine that answers, and without an engine Apptainer."""
    if engine is None and "apptainer" in installed:
        return "apptainer"
    if engine and engine.is_podman and "podman" in installed:
        return "podman"
    return installed[0] if installed else "docker"


def _has_entrypoint(found: Runnable) -> bool:
    return bool(found.image.settings.get("Entrypoint") if found.image else found.row.entrypoint)


def _mount_point(found: Runnable) -> str:
    row = found.row
    places = (*row.copy.values(), *row.models, row.workdir)
    own = [PurePosixPath(path) for path in places if path]
    taken = {str(folder) for path in own for folder in (path, *path.parents)}
    # Only the image itself tells which folders these have made.
    if found.engine and (row.run or row.base or PurePosixPath("/") in own):
        taken.update(found.engine.existing(found.tag, _MOUNT_POINTS))
    return next((point for point in _MOUNT_POINTS if point not in taken), _MOUNT_POINTS[-1])


def _require_driver(found: Runnable, gpus: HostGpus) -> None:
    """Under CDI and Apptainer, nothing else reads the image's NVIDIA_REQUIRE_CUDA."""
    row = found.row
    floor, is_here = row.driver, found.engine is None or found.engine.is_local
    is_checked = "NVIDIA_DISABLE_REQUIRE" not in os.environ
    if is_here and is_checked and floor and gpus.driver and gpus.driver < floor:
        finding = driver_too_old(f"{row.id} needs driver {floor}, and this host has {gpus.driver}.")
        raise HostError(finding.to_text(), [finding])


def _with_volumes(ours: Sequence[Mount], volumes: Sequence[Mount]) -> list[Mount]:
    """The user's own take the place of ours, and of all that we would mount in them."""
    mounts = {}
    for mount in ours:
        place = PurePosixPath(mount.destination)
        if not any(place.is_relative_to(volume.destination) for volume in volumes):
            mounts[mount.destination] = mount
    mounts.update((volume.destination, volume) for volume in volumes)
    # Apptainer mounts in the order given, and a folder must come before what lies in it.
    return sorted(mounts.values(), key=lambda mount: mount.destination.count("/"))


def _with_jupyter(asked: RunOptions) -> Sequence[PublishedPort]:
    starts_server = re.match(r"jupyter[ -](lab|notebook|server)\b", " ".join(asked.words))
    if starts_server and not asked.publish and not is_port_taken(_JUPYTER_PORT):
        return [PublishedPort(_JUPYTER_PORT, _JUPYTER_PORT)]
    return asked.publish
