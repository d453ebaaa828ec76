"""Debian 12's archive: where it is, and its package lists."""

import gzip
import lzma
import os
import re
import shutil
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import cache
from pathlib import Path

from debian.deb822 import Deb822, Release

from cudamatrix.errors import FailedError
from cudamatrix.lock.sources.download import download, get_bytes
from cudamatrix.lock.sources.package import DebianSource, Package
from cudamatrix.logins import without_secrets

SUITES: dict[DebianSource, str] = {"debian": "bookworm", "debian-security": "bookworm-security"}
# The last resort, which works on any host and keeps every file for good.
SNAPSHOT_ARCHIVE = "https://snapshot.debian.org/archive"
APT_FOLDER = Path("/etc/apt")
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_FIELDS = re.compile(
    r"^(Package|Version|Essential|Priority|Provides|Depends|Pre-Depends|Filename|Size|SHA256): (.*)$", re.MULTILINE
)


@dataclass(frozen=True)
class Entry:
    """A package as its archive lists it."""

    source: DebianSource
    snapshot: str
    fields: dict[str, str]

    def pin(self) -> Package:
        return Package(
            source=self.source,
            name=self.fields["Package"],
            version=self.fields["Version"],
            path=self.fields["Filename"],
            sha256=self.fields["SHA256"],
            size=int(self.fields["Size"]),
            snapshot=self.snapshot,
        )


def urls(package: Package) -> list[str]:
    return [f"{mirror}/{package.path}" for mirror in mirrors(package.source, package.snapshot)]


def mirrors(source: str, snapshot: str | None = None) -> list[str]:
    """Return the mirrors to try: only the configured one, or else this host's and then the snapshot archive."""
    if configured := os.environ.get(f"CUDAMATRIX_{source.upper().replace('-', '_')}_MIRROR"):
        return [configured.rstrip("/")]
    on_host = [url for url in _host_archives() if url.endswith(f"/{source}")]
    return [*on_host[:1], f"{SNAPSHOT_ARCHIVE}/{source}/{snapshot or _stamp(datetime.now(UTC))}"]


def providers_of(libraries: Collection[str]) -> dict[str, str]:
    """Find the package of Debian's main component that has each of these libraries, such as libGL.so.1."""
    names = b"|".join(re.escape(name.encode()) for name in libraries)
    line = re.compile(rb"\n(?:usr/)?lib/(?:x86_64-linux-gnu/(?:blas/|lapack/)?)?(" + names + rb") +(\S+)(?=\n)")
    found: dict[str, list[str]] = {}
    with gzip.open(_listed_file("debian", "main/Contents-amd64.gz")) as stream:
        while block := stream.read(8 << 20) + stream.readline():
            for name, places in line.findall(b"\n" + block):
                found.setdefault(name.decode(), []).extend(p.rpartition("/")[2] for p in places.decode().split(","))
    # Of several, the plain one has the shortest name: libavcodec59 beside libavcodec-extra59.
    return {name: min(packages, key=lambda package: (len(package), package)) for name, packages in found.items()}


@cache
def read_index(source: DebianSource, component: str) -> list[Entry]:
    release = _read_release(f"{_suite_url(source)}/InRelease")
    # Snapshots are taken every six hours, so the one of a day later has all that this release lists.
    snapshot = _stamp(min(parsedate_to_datetime(release["Date"]) + timedelta(days=1), datetime.now(UTC)))
    with lzma.open(_listed_file(source, f"{component}/binary-amd64/Packages.xz"), "rt", encoding="utf-8") as stream:
        # python-debian takes 20 times as long over these 60,000 paragraphs, whose wanted fields are all one line.
        paragraphs = "".join(filter(lambda line: line == "\n" or _FIELDS.match(line), stream)).split("\n\n")
    return [Entry(source, snapshot, dict(_FIELDS.findall(text))) for text in paragraphs if text.strip()]


def _suite_url(source: DebianSource) -> str:
    return f"{mirrors(source)[0]}/dists/{SUITES[source]}"


def _listed_file(source: DebianSource, name: str) -> Path:
    """Download a file that InRelease lists, and check its hash."""
    folder = _suite_url(source)
    listed = _read_release(f"{folder}/InRelease").get("SHA256", [])
    sha256 = next((entry["sha256"] for entry in listed if entry["name"] == name), None)
    if sha256 is None:
        raise FailedError(without_secrets(f"{folder}/InRelease does not list {name}. Is this a Debian mirror?"))
    return download([f"{folder}/{name}"], sha256, name)


@cache
def _read_release(url: str) -> Release:
    """Download InRelease, which has the hashes of the package lists. Check its signature, or else require TLS."""
    signed = get_bytes(url)
    if KEYRING.exists() and shutil.which("gpgv"):
        command = ["gpgv", "--keyring", str(KEYRING), "--status-fd", "2", "--output", "-"]
        result = subprocess.run(command, input=signed, capture_output=True, check=False)
        # The file has several signatures, and an older keyring lacks the newer keys.
        if b"[GNUPG:] GOODSIG" in result.stderr and b"[GNUPG:] BADSIG" not in result.stderr:
            return Release(result.stdout)
        raise FailedError(without_secrets(f"{url} is not signed by a key in {KEYRING}. Update debian-archive-keyring."))
    if not url.startswith("https://"):
        advice = "Use an https mirror, or install gpgv and debian-archive-keyring."
        raise FailedError(without_secrets(f"Nothing on this host can prove that {url} is Debian's. {advice}"))
    return Release(signed)


def _host_archives() -> list[str]:
    found = []
    for path in [*APT_FOLDER.glob("sources.list"), *sorted(APT_FOLDER.glob("sources.list.d/*"))]:
        if path.suffix not in (".list", ".sources") or not os.access(path, os.R_OK):
            continue
        text = path.read_text(encoding="utf-8", errors="replace")
        # Other vendors' archives also end in /debian, but have no component `main` under Debian's suite names.
        for url, suite in re.findall(r"^deb\s+(?:\[.*?\]\s+)?(http\S+)\s+(\S+)\s.*\bmain\b", text, re.MULTILINE):
            found.append((url, suite))
        if path.suffix == ".sources":
            for entry in Deb822.iter_paragraphs(text, use_apt_pkg=False):
                if "main" in entry.get("Components", "").split():
                    found += [(url, entry.get("Suites", "")) for url in entry.get("URIs", "").split()]
    suites = r"(bullseye|bookworm|trixie|forky|sid|testing|unstable)\b"
    return [url.rstrip("/") for url, suite in found if url.startswith("http") and re.match(suites, suite)]


def _stamp(moment: datetime) -> str:
    return moment.strftime("%Y%m%dT%H%M%SZ")
