from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler

import pytest

from cudamatrix.errors import FailedError, HostError
from cudamatrix.lock.sources import debian
from cudamatrix.lock.sources.download import cached_path, download, download_unpinned
from support import serving

DATA = bytes(range(256)) * 12_000
HASH = sha256(DATA).hexdigest()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAMATRIX_CACHE", str(tmp_path))


@contextmanager
def server(*script):
    """Answers each request with the next of: a status, "cut", "wrong", "fine". Yields its address and the ranges."""
    steps, ranges = iter(script), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            step = next(steps)
            ranges.append(self.headers["Range"])
            if isinstance(step, int):
                self.send_error(step)
                return
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            body = (DATA[::-1] if step == "wrong" else DATA)[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: 2 << 20] if step == "cut" else body)

    with serving(Handler) as address:
        yield f"{address}/file", ranges


def test_it_retries_and_resumes():
    counts = []
    with server(503, "cut", "fine") as (url, ranges):
        assert download([url], HASH, "file", counts.append).read_bytes() == DATA
    assert ranges == [None, None, f"bytes={2 << 20}-"]
    assert sum(counts) == len(DATA)


def test_the_next_address_serves_what_the_first_lacks():
    with server(404, "fine") as (url, ranges):
        assert download([url, url], HASH, "file").read_bytes() == DATA
    assert len(ranges) == 2


def test_a_wrong_hash_names_the_file_and_leaves_nothing():
    with server("wrong", "fine") as (url, _):
        with pytest.raises(FailedError, match=r"torch\.whl has the wrong hash"):
            download([url], HASH, "torch.whl")
        assert not cached_path(HASH).exists()
        assert download([url], HASH, "torch.whl").read_bytes() == DATA


def test_a_damaged_leftover_is_not_blamed_on_the_mirror():
    cached_path(HASH).parent.mkdir()
    cached_path(HASH).with_suffix(".part").write_bytes(b"from a machine that lost power")
    with server("fine", "fine") as (url, _):
        assert download([url], HASH, "file").read_bytes() == DATA


def test_a_login_never_reaches_a_message():
    with server(403) as (url, _), pytest.raises(HostError, match="HTTP 403") as raised:
        download([url.replace("://", "://me:hunter2@")], HASH, "file")
    assert "hunter2" not in str(raised.value)


def test_runs_at_once_download_once():
    with server("fine") as (url, ranges), ThreadPoolExecutor(4) as pool:
        assert {path.read_bytes() for path in pool.map(lambda _: download([url], HASH, "file"), range(4))} == {DATA}
    assert len(ranges) == 1


def test_an_unpinned_download_is_retried_and_leaves_only_the_file():
    with server(503, "cut", "fine", "cut", 404) as (url, _):
        assert download_unpinned(url, "file") == cached_path(HASH)
        with pytest.raises(HostError, match="HTTP 404"):
            download_unpinned(url, "file")
    assert list(cached_path(HASH).parent.iterdir()) == [cached_path(HASH)]


@pytest.mark.parametrize("address", [str, lambda path: path.as_uri()])
def test_a_local_file_is_copied(tmp_path, address):
    here, gone = address(tmp_path / "a b%20.whl"), address(tmp_path / "gone")
    (tmp_path / "a b%20.whl").write_bytes(DATA)
    assert download([gone, here], HASH, "file").read_bytes() == DATA
    with pytest.raises(HostError, match="no such file"):
        download_unpinned(gone, "file")


def test_where_debs_come_from(tmp_path, monkeypatch):
    monkeypatch.setattr(debian, "APT_FOLDER", tmp_path)
    monkeypatch.delenv("CUDAMATRIX_DEBIAN_MIRROR", raising=False)
    snapshot = f"{debian.SNAPSHOT_ARCHIVE}/debian/20260712T000000Z"
    (tmp_path / "sources.list").write_text(
        "deb http://a.example/ubuntu noble main\ndeb [arch=amd64] https://vendor.example/linux/debian bookworm stable\n"
    )
    assert debian.mirrors("debian", "20260712T000000Z") == [snapshot]
    (tmp_path / "sources.list.d").mkdir()
    (tmp_path / "sources.list.d/debian.sources").write_text(
        "URIs: http://b.example/debian/\nSuites: trixie\nComponents: main\n"
    )
    assert debian.mirrors("debian", "20260712T000000Z") == ["http://b.example/debian", snapshot]
    monkeypatch.setenv("CUDAMATRIX_DEBIAN_MIRROR", "https://c.example/d/")
    assert debian.mirrors("debian") == ["https://c.example/d"]


def test_an_unsigned_release_is_refused(monkeypatch):
    monkeypatch.setattr(debian, "get_bytes", lambda _: b"Date: Sat, 11 Jul 2026 10:16:37 UTC\n")
    monkeypatch.setenv("CUDAMATRIX_DEBIAN_MIRROR", "http://127.0.0.1")
    with pytest.raises(FailedError, match=r"not signed|Nothing on this host can prove"):
        debian.read_index("debian", "contrib")
