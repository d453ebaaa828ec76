"""The command that starts an image on the GPUs, for each runtime."""

import shlex

RUNTIMES = ("docker", "podman", "apptainer")
# The default of 64 MB ends torch's data loaders with a bus error. It is a limit, and reserves nothing.
_SHARED_MEMORY = "--shm-size=8g"
# Apptainer mounts the home folder and passes the environment, so the host's Python packages would win over the
# image's. `--cleanenv` would also drop CUDA_VISIBLE_DEVICES and the rest of what a scheduler sets.
_OWN_PYTHON = ("--env", "PYTHONNOUSERSITE=1,PYTHONPATH=,PYTHONHOME=")


def docker_line(reference: str) -> str:
    return shlex.join(["docker", "run", "--rm", "-it", "--gpus", "all", _SHARED_MEMORY, reference])


def podman_line(reference: str, *, tls: bool = True) -> str:
    gpus = ("--device", "nvidia.com/gpu=all", "--security-opt", "label=disable")
    plain = [] if tls else ["--tls-verify=false"]
    return shlex.join(["podman", "run", "--rm", "-it", *gpus, _SHARED_MEMORY, *plain, reference])


def apptainer_line(source: str, *, tls: bool = True) -> str:
    """Return the `apptainer run` command. It needs no --shm-size, because Apptainer shares the host's /dev/shm."""
    return shlex.join(["apptainer", "run", "--nv", *_OWN_PYTHON, *([] if tls else ["--no-https"]), source])
