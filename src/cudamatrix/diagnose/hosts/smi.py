"""Read nvidia-smi's output: the table, old or new, also on one line; -L; -q; -q -x; and --format=csv."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from cudamatrix.diagnose.hosts.model import Gpu, Host
from cudamatrix.rules.facts.gpus import architectures, in_arm_machines_only
from cudamatrix.rules.versions import Version

MAX_GPUS = 256
DRIVER = r"([3-9]\d\d\.\d{2,3}(?:\.\d{1,2})?)(?![.]?\d)"

# In order of trust: under WSL, the number after NVIDIA-SMI is not the driver's.
_DRIVERS = [
    re.compile(rf"(?:Driver [Vv]|Nvidia driver v)ersion\s{{0,60}}:\s{{0,9}}{DRIVER}"),
    re.compile(rf"KMD [Vv]ersion\s{{0,60}}:\s{{0,9}}{DRIVER}"),
    re.compile(rf"<driver_version>{DRIVER}"),
    re.compile(rf"NVIDIA-SMI\s{{1,9}}{DRIVER}"),
]
# "CUDA Version" alone may be a toolkit. It is the driver's only where nvidia-smi puts it.
_DRIVER_CUDA = [
    re.compile(r"Version\s{0,60}:\s{0,9}\d{3}\.[\d.]{2,7}[\s`,]{1,60}CUDA (?:UMD )?Version\s{0,60}:\s{0,9}(\d\d\.\d)"),
    re.compile(r"CUDA (?:UMD )?Version {10,60}: (\d\d\.\d)\b"),
    re.compile(r"<cuda_version>(\d\d\.\d)<"),
]
_NAMES = [
    re.compile(r"\|\s{0,6}\d{1,2}\s{1,4}(?!N/A)([A-Za-z][^|\n]{1,40}?)\s{1,30}(?:On|Off|N/A|WDDM|TCC|MCDM)\s{0,6}\|"),
    re.compile(r"GPU \d{1,3}: ([^\n:]{2,70}?) \(UUID"),
    re.compile(r"Product Name\s{0,60}: ([^\n:]{2,70}?)(?:\s{1,60}Product Brand|\s{0,60}(?:\n|$))"),
    re.compile(r"<product_name>([^<]{2,70})<"),
]
_CSV_HEADER = re.compile(
    r"(?:^|[,;\t])[ \"]{0,3}(?:gpu[ _])?(?:name|compute[ _]cap)[ \"]{0,3}(?:[,;\t]|$)", re.IGNORECASE
)
_CSV_NAME = re.compile(r"(?:NVIDIA|Tesla|GeForce|Quadro|TITAN|GRID|[AH]\d{2,3}\b)[\w ().-]{0,60}", re.IGNORECASE)
_ANY_NAME = re.compile(r"\w.*")
_CSV_CAPABILITY = re.compile(r"([1-9]|[12]\d)[.,](\d)")
_CSV_DRIVER = re.compile(DRIVER)
# Where a row starts, in output that has lost its line ends.
_CSV_ROW_START = re.compile(r" (?<=[\w\]] )(?=(?:\d{1,2}, )?(?:NVIDIA|Tesla) [^,\n]{2,50}, )")


def parse_smi(text: str) -> Host:
    """Return the host that nvidia-smi's output in `text` describes. Other text is ignored."""
    rows = list(islice(_csv_rows(text), MAX_GPUS))
    gpus = [gpu for gpu, _ in rows]
    for pattern in _NAMES:
        if not gpus or not all(gpu.sm for gpu in gpus):
            named = [Gpu.named(match[1]) for match in islice(pattern.finditer(text), MAX_GPUS)]
            gpus = named if not gpus or (named and all(gpu.sm for gpu in named)) else gpus
    driver = _first(_DRIVERS, text) or next((driver for _, driver in rows if driver), None)
    return Host(tuple(gpus), driver, _first(_DRIVER_CUDA, text), any(in_arm_machines_only(gpu.name) for gpu in gpus))


def _first(patterns: list[re.Pattern[str]], text: str) -> Version | None:
    return next((Version.parse(match[1]) for pattern in patterns if (match := pattern.search(text))), None)


def _csv_rows(text: str) -> Iterator[tuple[Gpu, Version | None]]:
    """Yield the GPU and driver of each CSV row. A row without a header must show a driver or a capability."""
    header: list[str] = []
    for line in _CSV_ROW_START.sub("\n", text).split("\n"):
        if len(line) > 1000:
            continue
        if _CSV_HEADER.search(line):
            header = [re.sub("^gpu_", "", cell.lower().replace(" ", "_")) for cell in _cells(line)]
        elif (header or "," in line) and (_CSV_NAME.search(line) or "compute_cap" in header):
            cells = _cells(line)
            if row := _csv_row(cells, header if len(header) == len(cells) else []):
                yield row


def _cells(line: str) -> list[str]:
    rows = csv.reader([line], delimiter=max(",;\t", key=line.count), skipinitialspace=True)
    return [cell.strip() for cell in next(rows, [])]


def _csv_row(cells: list[str], header: list[str]) -> tuple[Gpu, Version | None] | None:
    def column(title: str, form: re.Pattern[str]) -> re.Match[str] | None:
        candidates = [cell for name, cell in zip(header, cells, strict=True) if name == title] if header else cells
        return next(filter(None, map(form.fullmatch, candidates)), None)

    number, driver = column("compute_cap", _CSV_CAPABILITY), column("driver_version", _CSV_DRIVER)
    name = column("name", _ANY_NAME if header and (number or driver) else _CSV_NAME)
    sm = int(number[1] + number[2]) if number else None
    if not ((name or sm) if header else name and (driver or sm in architectures())):
        return None
    gpu = Gpu.named(name[0]) if name else Gpu(f"sm_{sm}", sm)
    # Without a header, a number that contradicts the name is some other column.
    if sm and (header or (not gpu.sm and sm in architectures())):
        gpu = Gpu(gpu.name, sm)
    return gpu, Version.parse(driver[1]) if driver else None
