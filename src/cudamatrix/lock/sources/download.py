"""Downloads into the content-addressed cache. A URL may also be a file: URL or an absolute path."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import requests
from filelock import FileLock

from cudamatrix.errors import FailedError, HostError
from cudamatrix.files import cache_folder
from cudamatrix.logins import without_secrets

ATTEMPTS = 4
TIMEOUT = (15, 180)
_CHUNK = 1 << 20
_TRANSIENT = {408, 429, 500, 502, 503, 504}


class _UnreadableError(requests.RequestException):
    """A local file cannot be opened. Unlike a download, it is not tried again."""


def cached_path(sha256: str) -> Path:
    """Return the path of a download in the cache. A file is moved there only once its hash is checked."""
    return cache_folder() / "sha256" / sha256


def download(urls: Sequence[str], sha256: str, name: str, advance: Callable[[int], object] = int) -> Path:
    """Get the file from the first URL that has it. `advance` gets each change in the number of bytes on disk."""
    path = cached_path(sha256)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".part")
    faults = []
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return path
        for url in urls:
            try:
                leftover = partial.exists() and partial.stat().st_size
                found = _retrieve(url, partial, advance)
                if found != sha256 and leftover:
                    # The fault may lie in what an earlier run left.
                    advance(-partial.stat().st_size)
                    partial.unlink()
                    found = _retrieve(url, partial, advance)
            except requests.RequestException as error:
                faults.append(f"  {url}: {_reason(error)}")
                continue
            if found != sha256:
                partial.unlink()
                raise FailedError(
                    f"{name} has the wrong hash, so the build stops.\n"
                    f"  expected sha256:{sha256}\n  got      sha256:{found}\n  from     {without_secrets(url)}\n"
                    "The mirror is faulty or the file was replaced. Try another mirror before you change the lock."
                )
            return partial.replace(path)
    advice = "Check the network and the mirror settings. If the file is gone for good, `cudamatrix lock --upgrade`."
    raise HostError(without_secrets("\n".join([f"Cannot download {name}.", *faults, advice])))


def download_unpinned(url: str, name: str) -> Path:
    """Get a file whose hash is not known in advance. The name of the result is its SHA-256."""
    with scratch_file() as partial:
        try:
            return partial.replace(cached_path(_retrieve(url, partial, int)))
        except requests.RequestException as error:
            message = f"Cannot download {name}.\n  {url}: {_reason(error)}\nCheck the URL, its login and the network."
            raise HostError(without_secrets(message)) from None


@contextmanager
def scratch_file() -> Iterator[Path]:
    """Yield a free path in the cache, for a file that is moved to its hash once it is complete."""
    partial = cached_path(secrets.token_hex(32)).with_suffix(".part")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def get_bytes(url: str) -> bytes:
    """Download a small file whose hash is not known in advance."""
    session = requests.Session()
    session.mount(url, requests.adapters.HTTPAdapter(max_retries=ATTEMPTS - 1))
    try:
        with session:
            response = session.get(url, timeout=TIMEOUT)
        response.raise_for_status()
    except requests.RequestException as error:
        raise HostError(without_secrets(f"Cannot download {url}: {_reason(error)}. Check the network.")) from None
    return response.content


def _retrieve(url: str, partial: Path, advance: Callable[[int], object]) -> str:
    """Fill `partial`, going on where an earlier attempt or run stopped. Returns its hash."""
    partial.touch()
    advance(partial.stat().st_size)
    for attempt in range(ATTEMPTS):
        try:
            (_copy if url.startswith(("/", "file:")) else _append)(url, partial, advance)
            break
        except requests.RequestException as error:
            final = error.response is not None and error.response.status_code not in _TRANSIENT
            if final or isinstance(error, _UnreadableError) or attempt == ATTEMPTS - 1:
                advance(-partial.stat().st_size)
                raise
            time.sleep(0.25 * 3**attempt)
    with partial.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _append(url: str, partial: Path, advance: Callable[[int], object]) -> None:
    have = partial.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        if have and response.status_code == 416:
            return
        response.raise_for_status()
        resumed = response.status_code == 206
        advance(0 if resumed else -have)
        with partial.open("ab" if resumed else "wb") as stream:
            for chunk in response.iter_content(_CHUNK):
                stream.write(chunk)
                advance(len(chunk))


def _copy(url: str, partial: Path, advance: Callable[[int], object]) -> None:
    path = Path(url if url.startswith("/") else unquote(re.sub(r"^file:(//(localhost)?(?=/))?|#.*", "", url)))
    try:
        if not path.is_file():
            raise _UnreadableError("there is no such file")
        source = path.open("rb")
    except OSError as error:
        raise _UnreadableError(error.strerror or str(error)) from None
    advance(-partial.stat().st_size)
    with source, partial.open("wb") as stream:
        while chunk := source.read(_CHUNK):
            stream.write(chunk)
            advance(len(chunk))


def _reason(error: requests.RequestException) -> str:
    if isinstance(error, _UnreadableError):
        return str(error)
    if error.response is not None:
        return f"HTTP {error.response.status_code}"
    if isinstance(error, requests.exceptions.SSLError):
        return "its certificate is not trusted (REQUESTS_CA_BUNDLE names other CAs)"
    return "no answer in time" if isinstance(error, requests.Timeout) else "the connection failed"
