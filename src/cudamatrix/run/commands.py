"""The command lines of Docker, Podman and Apptainer.

`start_command` writes the ones that we run, and `run_line` short ones for people to copy.
"""

import re
import shlex
import shutil
from collections.abc import Sequence

from cudamatrix.errors import InputError
from cudamatrix.image import apptainer
from cudamatrix.image.engine import CDI_NAME, JETSON_MODE
from cudamatrix.run.options import Mount

# The default of 64 MB ends torch's data loaders with a bus error. A limit reserves nothing.
SHARED_MEMORY = "--shm-size=8g"
# Apptainer mounts the home folder and passes the environment, so the host's Python packages would
# win over the image's. `--cleanenv` would also drop what a scheduler sets.
OWN_PYTHON = ("--env", "PYTHONNOUSERSITE=1,PYTHONPATH=,PYTHONHOME=")
# SELinux would keep the container from the GPUs' devices, and from a mounted folder.
NO_SELINUX = ("--security-opt", "label=disable")

# The options for each way to pass GPUs in, and each runtime's usual way. Docker also takes CDI.
_GPU_OPTIONS = {
    "--gpus": ("--gpus", "all"),
    "CDI": ("--device", CDI_NAME),
    "--nv": ("--nv",),
    JETSON_MODE: ("--runtime", "nvidia"),
}
GPU_MODES = {"docker": "--gpus", "podman": "CDI", "apptainer": "--nv"}
# Before and after those for the GPU. Apptainer needs no --shm-size: it shares the host's /dev/shm.
_LINE_OPTIONS = {
    "docker": (("--rm", "-it"), (SHARED_MEMORY,)),
    "podman": (("--rm", "-it"), (*NO_SELINUX, SHARED_MEMORY)),
    "apptainer": ((), OWN_PYTHON),
}
_WITHOUT_TLS = {"docker": (), "podman": ("--tls-verify=false",), "apptainer": ("--no-https",)}


def program_of(runtime: str) -> str:
    """Name the runtime's program. Singularity stands in for Apptainer."""
    if runtime == "apptainer":
        return next(filter(shutil.which, apptainer.NAMES), runtime)
    return runtime


def start_command(
    runtime: str,
    image: str,
    options: Sequence[str],
    words: Sequence[str],
    *,
    gpu_mode: str | None,
    devices: Sequence[str] = (),
    use_entrypoint: bool = False,
) -> list[str]:
    """Run `words` in the image, or with `use_entrypoint` pass them to the image's own command.

    `gpu_mode` is None for no GPU. Without `devices`, the container gets every GPU.
    """
    if runtime == "apptainer":
        # Without --no-eval, a shell would expand the entrypoint's arguments.
        action = ["run", "--no-eval"] if use_entrypoint else ["exec"]
        action += apptainer.privileges()
    else:
        action = ["run", "--rm"]
        if not image.startswith("docker-daemon:"):
            action.append("--pull=never")
        if gpu_mode is None:
            # Where NVIDIA's runtime is the default, it acts on the image's variable unasked.
            action += ["--env", "NVIDIA_VISIBLE_DEVICES=void"]
        if not use_entrypoint:
            options = [*options, "--entrypoint="]
    if gpu_mode:
        action += _gpu_options(gpu_mode, devices)
    return [program_of(runtime), *action, *options, image, *words]


def _gpu_options(gpu_mode: str, devices: Sequence[str]) -> Sequence[str]:
    listed = ",".join(devices)
    if not devices:
        return _GPU_OPTIONS[gpu_mode]
    if gpu_mode == "--gpus":
        return ["--gpus", csv_field(f"device={listed}")]
    if gpu_mode == "CDI":
        kind = CDI_NAME.partition("=")[0]
        return [word for device in devices for word in ("--device", f"{kind}={device}")]
    return [*_GPU_OPTIONS[gpu_mode], "--env", f"CUDA_VISIBLE_DEVICES={listed}"]


def mount_options(runtime: str, mount: Mount) -> list[str]:
    """Unlike --volume, --mount takes any path."""
    is_volume = isinstance(mount.source, str)
    if is_volume and runtime == "apptainer":
        raise InputError(f"Apptainer has no volumes. For a folder, write ./{mount.source}.")
    fields = ["type=volume" if is_volume else "type=bind"]
    fields += [f"source={mount.source}", f"destination={mount.destination}"]
    if mount.read_only:
        fields.append("readonly")
    return ["--mount", ",".join(map(csv_field, fields))]


def apptainer_variables(env: Sequence[str]) -> list[str]:
    options = []
    for variable in env:
        # It passes the host's variables by itself, so a bare name needs no option.
        if "=" not in variable:
            continue
        # It reads an --env as CSV if that has a second =. Otherwise it drops a quote at the end,
        # so such a variable is given twice.
        if variable.endswith('"'):
            variable = f"{csv_field(variable)},{csv_field(variable)}"
        elif variable.count("=") > 1:
            variable = csv_field(variable)
        # Without --no-eval, a shell would expand the value.
        options += ["--no-eval", "--env", variable]
    return options


def csv_field(text: str) -> str:
    """All three runtimes read --mount as CSV, and Apptainer also --env."""
    if re.search(r'[,"\n]', text):
        return '"{}"'.format(text.replace('"', '""'))
    return text


def run_line(
    runtime: str, image: str, *, for_this_host: bool, tls: bool = True, jetson: bool = False
) -> str:
    without_tls = () if tls else _WITHOUT_TLS[runtime]
    gpu = _GPU_OPTIONS[JETSON_MODE if jetson and runtime == "docker" else GPU_MODES[runtime]]
    before, after = _LINE_OPTIONS[runtime]
    if for_this_host and runtime == "apptainer":
        after = (*after, *apptainer.privileges())
    return shlex.join([runtime, "run", *before, *gpu, *after, *without_tls, image])
