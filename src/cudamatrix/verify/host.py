"""The testinfra host through which tests reach a container."""

from typing import Any

from testinfra.backend.base import BaseBackend
from testinfra.host import Host

from cudamatrix.image.engine import connect


class EngineBackend(BaseBackend):  # type: ignore[misc]
    """A testinfra backend that runs commands through the engine's API.

    testinfra's own Docker backend needs the `docker` command, which may be absent or talk to another engine.
    """

    NAME = "cudamatrix"

    def run(self, command: str, *arguments: str, **_: Any) -> Any:
        line = self.get_command(command, *arguments)
        status, stdout, stderr = connect().execute(self.hostname, ["/bin/sh", "-c", line])
        return self.result(status, self.encode(line), stdout, stderr)


class ContainerHost(Host):  # type: ignore[misc]
    def check_output(self, command: str, *arguments: str, **options: Any) -> Any:
        """Run a command and return its stdout. Unlike testinfra's, a failure shows the output as text, not bytes."""
        result = self.run(command, *arguments, **options)
        if result.rc:
            output = (result.stderr or result.stdout).strip()[-3000:]
            raise AssertionError(f"`{self.backend.quote(command, *arguments)}` ended with {result.rc}\n{output}")
        return result.stdout.rstrip("\r\n")


def host_for(container: str) -> Any:
    backend = EngineBackend(container)
    host = ContainerHost(backend)
    backend.set_host(host)
    return host
