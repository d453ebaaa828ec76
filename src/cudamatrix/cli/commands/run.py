"""`cudamatrix run`"""

import os
import re
import shlex
import signal
from pathlib import Path

import click

from cudamatrix.cli.common import json_option, matrix_option, on_this_host, one, show
from cudamatrix.console import note
from cudamatrix.diagnose.smi import attached_gpus
from cudamatrix.errors import HostError, InputError
from cudamatrix.image.builder import Builder
from cudamatrix.image.current import build_dev
from cudamatrix.image.engine import RUNTIMES, connect
from cudamatrix.image.usage import touch_use
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.programs import require_program
from cudamatrix.publish.registry.repository import Reference
from cudamatrix.run.launch import Launch, Launcher
from cudamatrix.run.mount_points import making_mount_points, nested_mounts, run_to_end
from cudamatrix.run.options import Mount, RunOptions, parse_gpus, parse_variable, parse_volume
from cudamatrix.run.ports import PublishedPort, parse_port
from cudamatrix.run.runnable import Runnable


class _RunCommand(click.Command):
    """What follows `--` is the command, also where the ID before it is left out."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        after = args[args.index("--") + 1 :] if "--" in args else []
        rest = super().parse_args(ctx, args)
        if after and len(ctx.params["words"]) < len(after):
            ctx.params.update(name=None, words=tuple(after))
        return rest


@click.command("run", cls=_RunCommand)
@click.argument("name", metavar="[ID or REF]", required=False)
@click.argument("words", nargs=-1, metavar="[-- CMD...]")
@click.option("--dev", is_flag=True, help="With the row's `dev:` tools. It builds what they need.")
@click.option(
    "--no-mount", is_flag=True, help="Run the image as it ships: its own code, user and home."
)
@click.option(
    "--runtime",
    type=click.Choice(RUNTIMES, case_sensitive=False),
    help="Default: the first of these that works.",
)
@click.option(
    "--gpus",
    "devices",
    type=parse_gpus,
    metavar="GPUS",
    help="As Docker's: all, a count, or device=0,1. Default: all that this host has.",
)
@click.option("--no-gpu", is_flag=True, help="Leave this host's GPUs out.")
@click.option(
    "--env",
    "-e",
    type=parse_variable,
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Set a variable, or pass on yours. May be repeated.",
)
@click.option(
    "--env-file",
    "env_files",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="Set the variables of this file, as Docker does. May be repeated.",
)
@click.option(
    "--volume",
    "-v",
    "volumes",
    type=parse_volume,
    multiple=True,
    metavar="HOST_PATH:PATH[:ro]",
    help="Mount a folder, a file or a named volume. May be repeated.",
)
@click.option(
    "--publish",
    "-p",
    type=parse_port,
    multiple=True,
    metavar="[[ADDRESS:]HOST_PORT:]PORT",
    help="Publish a port, by default on 127.0.0.1. May be repeated.",
)
@click.option(
    "--print", "only_print", is_flag=True, help="Print the runtime's command instead of running it."
)
@matrix_option
@json_option
def command(
    name: str | None,
    words: tuple[str, ...],
    dev: bool,
    no_mount: bool,
    runtime: str | None,
    devices: tuple[str, ...] | None,
    no_gpu: bool,
    env: tuple[str, ...],
    env_files: tuple[Path, ...],
    volumes: tuple[Mount, ...],
    publish: tuple[PublishedPort, ...],
    only_print: bool,
    matrix_path: Path | None,
    as_json: bool,
) -> int:
    """Run CMD in a built image: with the GPUs, as you, and with the code in your folder.

    Without CMD, start its service or a shell. A CMD that starts with - is arguments for the
    image's entrypoint. A REF, which is HOST/PATH:TAG or HOST/PATH@DIGEST, runs as it ships.
    """
    reference = Reference.parse(name) if name and Reference.is_one(name) else None
    as_shipped = no_mount or reference is not None
    if dev and as_shipped:
        raise InputError(
            "--dev works on the code in your folder, so it takes no REF or --no-mount."
        )
    if no_gpu and devices is not None:
        raise InputError("--gpus and --no-gpu exclude each other.")
    wanted = reference or _choose_row(matrix_path, name)
    gpus = None if no_gpu else attached_gpus()
    launcher = Launcher(runtime, only_print=only_print)
    if launcher.is_remote and not as_shipped:
        if dev:
            raise HostError("--dev mounts your folder, and the engine is on another host.")
        note("The engine is on another host, so the image runs as it ships, without your folder.")
        as_shipped = True
    if isinstance(wanted, Reference):
        found = _find_reference(launcher, wanted)
    else:
        found = _find_row(launcher, *wanted, dev=dev, as_shipped=as_shipped)
    if devices is not None and gpus is None:
        raise HostError(
            "--gpus asks for a GPU, and this host has none. `cudamatrix doctor` says why."
        )

    asked = RunOptions(words, env, env_files, publish, volumes, devices or (), as_shipped)
    launch = launcher.prepare(found, asked, gpus)
    if gpus is None and not no_gpu:
        note(f"{found.row.id}: this host has no NVIDIA GPU, so the container runs without one.")
    if only_print:
        show(as_json, {"command": launch.command}, shlex.join(launch.command))
        return 0
    touch_use(found.matrix, found.row)
    return _start(found, launch)


def _choose_row(matrix_path: Path | None, name: str | None) -> tuple[Matrix, Row]:
    if name and name.lower().endswith(".sif"):
        raise InputError(
            f"{name} is a file, and `run` takes an image's id.",
            remedy="`cudamatrix run ID --runtime apptainer` starts ID.sif of this folder "
            "on a host without an engine.",
        )
    matrix = load_matrix(matrix_path)
    if name and not re.match(r"(?i)cu\d|.*[*?]", name):
        raise InputError(f"{name} is no image. To run it, write: cudamatrix run -- {name} ...")
    return matrix, on_this_host(matrix, one(matrix, name))


def _find_row(
    launcher: Launcher, matrix: Matrix, row: Row, *, dev: bool, as_shipped: bool
) -> Runnable:
    if not dev:
        return launcher.find(matrix, row, as_shipped=as_shipped)
    if row.dev is None:
        raise InputError(
            f"{matrix.path}:{row.line}: {row.id} has no `dev:`.",
            remedy="Add one to the row, such as dev: {pip: [pytest]}.",
        )
    plan, image = build_dev(LockStore(matrix), row, Builder(connect()))
    return Runnable(matrix, row, plan, image, connect())


def _find_reference(launcher: Launcher, reference: Reference) -> Runnable:
    # It brings the registry's client and the SBOM's library, which an edit should not wait for.
    from cudamatrix.publish.by_reference import find_reference

    engine = None if launcher.runtime == "apptainer" else connect()
    pulled = find_reference(reference, engine, needs_lock=False)
    plan, tag = pulled.plan, None if reference.is_digest else str(reference)
    return Runnable(plan.matrix, plan.row, plan, pulled.image, engine, tag)


def _start(found: Runnable, launch: Launch) -> int:
    program = require_program(launch.command[0], remedy="Install it, or use another --runtime.")
    os.environ.update(launch.environment)
    for mount in launch.mounts:
        # As Docker makes it for -v, but the user's own.
        if isinstance(mount.source, Path) and not mount.source.exists():
            note(f"{mount.source} does not exist, so it is made as a folder.")
            mount.source.mkdir(parents=True)
    if nested := nested_mounts(launch.mounts):
        results = found.matrix.make_results_folder(found.row)
        with making_mount_points(nested, results.with_name("mount-points")):
            return run_to_end(launch.command)
    # The runtime takes this process's place, so signals and the exit status need no forwarding.
    # It would inherit that Python ignores SIGPIPE.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return os.execv(program, launch.command)
