"""The only module that talks to the container engine. It uses the API, so no `docker` command is needed."""

import io
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest
from docker.utils import decode_json_header

from cudamatrix.errors import FailedError, HostError

CONTAINER_LABEL = "io.cudamatrix.container"
# One step of a large image can be silent for this long.
_TIMEOUT = 4 * 3600
_CHUNK = 1 << 20
# The engine reports file modes as Go's os.FileMode, in which this bit marks a folder.
_FOLDER_MODE = 1 << 31

Watcher = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Container:
    """A running container.

    `gpu_mode` is how GPUs were passed in, if they were. `gpu_errors` has the engine's error for each GPU request that
    it rejected.
    """

    id: str
    gpu_mode: str | None
    gpu_errors: tuple[str, ...]

    @property
    def driver_too_old(self) -> bool:
        """Whether the NVIDIA Container Toolkit rejected the host's driver for the image's NVIDIA_REQUIRE_CUDA."""
        return any("unsatisfied condition" in error for error in self.gpu_errors)


@cache
def connect() -> "Engine":
    try:
        client = docker.from_env(timeout=20)
    except DockerException as error:
        where = os.environ.get("DOCKER_HOST", "its socket")
        if "PermissionError" in repr(error):
            raise HostError(
                f"No permission to use the Docker engine at {where}.",
                remedy="Run `sudo usermod -aG docker $USER` and log in again, or use rootless Docker.",
            ) from None
        raise HostError(
            f"No Docker engine answers at {where}.",
            remedy="Install Docker or start it (`sudo systemctl start docker`), "
            "or set DOCKER_HOST. `check`, `lock`, `render` and `context` need no engine.",
        ) from None
    client.api.timeout = _TIMEOUT
    return Engine(client.api)


def registry_digest(reference: str) -> str:
    """Look up an image's digest in its registry. Only this call connects to the engine."""
    return connect().registry_digest(reference)


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    """Turn the Docker client's exceptions into ours. `action` completes "The engine could not ..."."""
    try:
        yield
    except APIError as error:
        raise _error_for(action, str(error.explanation)) from None
    # Streamed responses bypass requests, so one that is cut off raises urllib3's own error.
    except (DockerException, requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise HostError(f"The Docker engine stopped answering while asked to {action}: {error}") from None


def _error_for(action: str, reason: str) -> HostError | FailedError:
    if "no space left" in reason.lower():
        return HostError(
            f"The engine's disk is full, so it could not {action}.", remedy="`cudamatrix prune` frees space."
        )
    return FailedError(f"The engine could not {action}: {reason.strip()}")


def _checked_events(action: str, events: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the events of a streamed response, and raise on an error event: the status is 200 even on failure."""
    for event in events:
        if "error" in event:
            raise _error_for(action, event["error"])
        yield event


def _ignore(event: dict[str, Any]) -> None:
    pass


class Engine:
    def __init__(self, api: Any) -> None:
        self._api = api

    @cached_property
    def info(self) -> dict[str, Any]:
        with _translate_errors("describe itself"):
            return dict(self._api.info())

    @cached_property
    def _version(self) -> dict[str, Any]:
        with _translate_errors("tell its version"):
            return dict(self._api.version())

    @property
    def is_podman(self) -> bool:
        return any("podman" in part["Name"].lower() for part in self._version.get("Components") or ())

    @property
    def name(self) -> str:
        """The engine's name and version, such as "docker 20.10.24" or "podman 4.3.1"."""
        return f"{'podman' if self.is_podman else 'docker'} {self._version['Version']}"

    @property
    def is_rootless(self) -> bool:
        return "name=rootless" in (self.info.get("SecurityOptions") or ())

    @property
    def uses_containerd_store(self) -> bool:
        return any("containerd.snapshotter" in value for _, value in self.info.get("DriverStatus") or ())

    @property
    def loads_known_layers_by_name(self) -> bool:
        """Whether an archive for `load` may omit layers that the engine has, as with Docker's classic image store."""
        return not self.uses_containerd_store and not self.is_podman

    def storage_folder(self) -> Path | None:
        """Where the engine keeps its images, if that is on this machine."""
        folder = Path(self.info.get("DockerRootDir", ""))
        local = self._api.base_url.startswith("http+docker://localhost")
        return folder if local and folder.is_absolute() and os.path.isdir(folder) else None

    def inspect(self, reference: str) -> dict[str, Any] | None:
        with _translate_errors(f"inspect {reference}"), suppress(NotFound):
            return dict(self._api.inspect_image(reference))
        return None

    def images(self) -> list[dict[str, Any]]:
        """Every image, the builder's intermediate ones included."""
        with _translate_errors("list its images"):
            return list(self._api.images(all=True))

    def tag(self, reference: str, tag: str) -> None:
        with _translate_errors(f"tag {tag}"):
            self._api.tag(reference, *tag.rsplit(":", 1))

    def remove(self, reference: str) -> bool:
        """Remove an image, and return whether that worked. An image that is in use is never removed by force."""
        with _translate_errors(f"remove {reference}"), suppress(APIError):
            self._api.remove_image(reference)
            return True
        return False

    def build(self, context: Iterator[bytes], tag: str, log: Callable[[str], object], *, no_cache: bool) -> None:
        """Build a context with the classic builder, which every engine has, and with no network."""
        with _translate_errors("build"):
            events = self._api.build(
                fileobj=context,
                custom_context=True,
                tag=tag,
                nocache=no_cache,
                network_mode="none",
                rm=True,
                forcerm=True,
                use_config_proxy=False,
                timeout=_TIMEOUT,
                decode=True,
            )
            for event in _checked_events("build", events):
                log(event.get("stream", ""))

    def load(self, archive: IO[bytes]) -> None:
        with _translate_errors("load an image"):
            list(_checked_events("load an image", self._api.load_image(iter(lambda: archive.read(_CHUNK), b""))))

    def save(self, reference: str, sink: IO[bytes]) -> None:
        """Write the image as `docker save` does."""
        with _translate_errors(f"save {reference}"):
            sink.writelines(self._api.get_image(reference, chunk_size=_CHUNK))

    def export(self, reference: str) -> Iterator[bytes]:
        """The image's file system as one tar stream."""
        with self._unstarted_container(reference) as container:
            yield from self._api.export(container, chunk_size=_CHUNK)

    def read_file(self, reference: str, path: str) -> bytes:
        with self._unstarted_container(reference) as container:
            archive = b"".join(self._api.get_archive(container, path)[0])
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            return (tar.extractfile(tar.getmembers()[0]) or io.BytesIO()).read()

    def folders_among(self, reference: str, paths: Iterable[str]) -> dict[str, bool]:
        """For each of the paths that may exist in the image, return whether it is a folder. A symlink is not."""
        found = {}
        with self._unstarted_container(reference) as container:
            for path in paths:
                response = self._api.head(f"{self._api.base_url}/containers/{container}/archive", params={"path": path})
                if response.status_code != HTTPStatus.NOT_FOUND:
                    status = response.headers.get("X-Docker-Container-Path-Stat")
                    found[path] = bool(status and decode_json_header(status)["mode"] & _FOLDER_MODE)
        return found

    def remove_stopped_containers(self) -> None:
        """Remove our stopped containers that are over an hour old, which a killed run left behind."""
        with _translate_errors("remove containers"):
            self._api.prune_containers({"label": CONTAINER_LABEL, "until": "1h"})

    def registry_digest(self, reference: str) -> str:
        with _translate_errors(f"look up {reference} in its registry"):
            return str(self._api.inspect_distribution(reference)["Descriptor"]["digest"])

    def pull(self, reference: str, login: dict[str, str] | None = None, watch: Watcher = _ignore) -> None:
        """Pull an image. Without `login`, use the credentials that `docker login` stored."""
        with _translate_errors(f"pull {reference}"):
            events = self._api.pull(reference, platform="linux/amd64", auth_config=login, stream=True, decode=True)
            for event in _checked_events(f"pull {reference}", events):
                watch(event)

    def push(self, tag: str, login: dict[str, str], watch: Watcher = _ignore) -> None:
        with _translate_errors(f"push {tag}"):
            events = self._api.push(*tag.rsplit(":", 1), auth_config=login, stream=True, decode=True)
            for event in _checked_events(f"push {tag}", events):
                watch(event)

    @contextmanager
    def container(self, reference: str, *, gpus: bool = False, lifetime: int = 7200) -> Iterator[Container]:
        """Run an idle container under the strictest common settings: unnamed user, read-only root, no network.

        It stops and removes itself after `lifetime` seconds, even if this process is killed.
        """
        modes = {
            "--gpus": DeviceRequest(count=-1, capabilities=[["gpu"]]),
            "CDI": DeviceRequest(driver="cdi", device_ids=["nvidia.com/gpu=all"]),
        }
        errors: list[str] = []
        for mode in [*modes, None] if gpus else [None]:
            try:
                started = self._start(reference, [modes[mode]] if mode else None, lifetime)
                break
            except FailedError as error:
                if mode is None:
                    raise
                errors.append(f"{mode}: {error}")
        try:
            yield Container(started, mode, tuple(errors))
        finally:
            self._discard(started)

    def execute(self, container: str, command: Sequence[str]) -> tuple[int, bytes, bytes]:
        """Run a command in the container, and return its exit status, stdout and stderr."""
        with _translate_errors("run a command in the container"):
            execution = self._api.exec_create(container, list(command))
            stdout, stderr = self._api.exec_start(execution, demux=True)
            return int(self._api.exec_inspect(execution)["ExitCode"]), stdout or b"", stderr or b""

    @contextmanager
    def _unstarted_container(self, reference: str) -> Iterator[str]:
        """Create a container without starting it, to read the image's files."""
        with _translate_errors(f"read {reference}"):
            created = self._api.create_container(reference, entrypoint=["none"], labels={CONTAINER_LABEL: ""})["Id"]
            try:
                yield created
            finally:
                self._discard(created)

    def _start(self, reference: str, devices: list[DeviceRequest] | None, lifetime: int) -> str:
        with _translate_errors("start a container"):
            settings = self._api.create_host_config(
                read_only=True,
                tmpfs={"/tmp": "exec,mode=1777"},
                shm_size="1g",
                network_mode="none",
                auto_remove=True,
                device_requests=devices,
            )
            created = self._api.create_container(
                reference,
                [str(lifetime)],
                entrypoint=["/bin/sleep"],
                user="54321:54321",
                # Where NVIDIA's runtime is the default, it would act on the image's variable even without a request.
                environment=None if devices else {"NVIDIA_VISIBLE_DEVICES": "void"},
                labels={CONTAINER_LABEL: ""},
                host_config=settings,
                use_config_proxy=False,
            )["Id"]
            try:
                self._api.start(created)
            except APIError:
                self._discard(created)
                raise
            return str(created)

    def _discard(self, container: str) -> None:
        with _translate_errors("remove a container"), suppress(APIError):
            self._api.remove_container(container, force=True, v=True)
