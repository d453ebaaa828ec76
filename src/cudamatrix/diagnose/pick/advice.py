"""When no image fits: the driver that would do, or the row to add."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from cudamatrix.diagnose.hosts.model import Host
from cudamatrix.diagnose.pick.fit import fitting
from cudamatrix.findings import Finding
from cudamatrix.matrix.model import Matrix
from cudamatrix.rules.facts.gpus import architectures
from cudamatrix.rules.facts.toolkits import newest_toolkit
from cudamatrix.rules.facts.torch import torch_releases
from cudamatrix.rules.nearest import nearest_working
from cudamatrix.rules.stack import Stack, judge, judge_driver_for_gpu
from cudamatrix.rules.versions import Version


def why_nothing_fits(matrix: Matrix, host: Host) -> list[Finding]:
    if beyond := list(beyond_any_image(host)):
        return beyond
    torch = any(image.stack.torch for image in matrix.rows)
    driver, row = host.driver_or_branch, row_for(host, torch=torch)
    add = f"add this row to matrix.yaml: {row_text(matrix, row)}" if row else ""

    later = [image for image in fitting(matrix, replace(host, driver=None, ceiling=None)) if image.driver]
    if driver and later:
        image = min(later, key=lambda image: image.driver or driver)
        message = f"Every image for {host.gpus_text()} needs a newer driver than {driver}."
        remedy = f"Upgrade the driver to {image.driver} or newer, for {image.id}." + (f" Or {add}" if add else "")
        return [Finding("driver-too-old", "error", message, remedy=remedy)]

    message = f"No image of the matrix is built for {host.gpus_text()}."
    remedies = [add[0].upper() + add[1:]] if add else ["No known CUDA release serves this with that driver."]
    if len(host.arch) > 1:
        message = f"No one image of the matrix serves {host.gpus_text()}."
        for gpu in dict.fromkeys(gpu for gpu in host.gpus if gpu.sm):
            alone = replace(host, gpus=(gpu,))
            if rows := fitting(matrix, alone):
                remedies.append(f"For {gpu} alone (--gpus device=N): {rows[0].id}.")
            elif not row and (own := row_for(alone, torch=torch)):
                remedies.append(f"For {gpu} alone, add this row: {row_text(matrix, own)}")
    return [Finding("arch-not-built", "error", message, remedy="\n".join(remedies))]


def beyond_any_image(host: Host) -> Iterator[Finding]:
    """Faults of the machine itself, which no row cures."""
    if not host.arch:
        for gpu in dict.fromkeys(gpu for gpu in host.gpus if gpu.foreign):
            remedy = "No CUDA image can serve it. Start from its maker's own images."
            yield Finding("unsupported-device", "error", f"{gpu.name} {gpu.foreign}.", remedy=remedy)
    elif host.arm or any(architectures()[sm].arm for sm in host.arch if sm in architectures()):
        message = f"This is an Arm machine, with {host.gpus_text()}, and images are linux/amd64."
        remedy = "Start from NVIDIA's arm64 images; for a Jetson, from its JetPack images."
        yield Finding("unsupported-device", "error", message, remedy=remedy)
    elif driver := host.driver_or_branch:
        yield from driver_against_gpus(driver, host.arch)


def driver_against_gpus(driver: Version, arch: tuple[int, ...]) -> list[Finding]:
    return [finding for sm in arch for finding in judge_driver_for_gpu(driver, sm)]


def row_for(host: Host, *, torch: bool = True) -> Stack | None:
    """The newest known stack that works on the host as it is: with torch, if that is wanted and any torch does."""
    if not host.arch or host.unidentified or any(beyond_any_image(host)):
        return None
    drivers = (driver,) if (driver := host.driver_or_branch) else ()
    if max(host.arch) > max(newest_toolkit().targets):
        return Stack(newest_toolkit().version, host.arch)
    # A torch's default build comes first: the others need PyTorch's own index.
    releases = list(reversed(torch_releases().values())) if torch else []
    builds = [(release.default_cuda, release) for release in releases]
    builds += [(cuda, release) for release in releases for cuda in reversed(release.builds)]
    for cuda, release in builds:
        if not judge(stack := Stack(cuda, host.arch, release.latest, drivers=drivers)):
            return replace(stack, drivers=())
    nearest = nearest_working(Stack(newest_toolkit().version, host.arch, drivers=drivers))
    return replace(nearest, drivers=()) if nearest and nearest.drivers == drivers else None


def row_text(matrix: Matrix, row: Stack, *, nvcc: bool = False) -> str:
    """The row as it can be pasted into this matrix: with a variant, if its id is taken."""
    ids = {image.id for image in matrix.rows}
    plain = "-".join([f"cu{row.cuda.parts[0]}{row.cuda.parts[1]}", *(f"sm{sm}" for sm in row.arch)])
    extra = ", nvcc: true" if nvcc else ""
    if plain in ids:
        extra += f", variant: {next(f'v{n}' for n in count(2) if f'{plain}-v{n}' not in ids)}"
    return f"{row.to_yaml()[:-1]}{extra}}}"
