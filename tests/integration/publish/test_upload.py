"""Uploads, also those that break off, against a real registry behind a gateway."""

import io
import random
import re
from contextlib import nullcontext
from threading import Event
from types import SimpleNamespace
from unittest import mock

import pytest

from cudamatrix import console, network
from cudamatrix.errors import FailedError, HostError
from cudamatrix.image.layers import store
from cudamatrix.image.layers.streams import uncompressed
from cudamatrix.publish.registry import upload
from cudamatrix.publish.registry.client import Descriptor, RegistryClient
from cudamatrix.publish.registry.connection import Connection
from cudamatrix.publish.registry.repository import Repository
from cudamatrix.publish.registry.upload import LIMITS, LayerLimits, limits_of, send_layers, too_slow
from support.registries import CREDENTIALS, ask, gateway, registry

DATA = random.Random(0).randbytes(300_000)
BLOB = Descriptor.of("application/octet-stream", DATA)


@pytest.fixture
def send(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "time", SimpleNamespace(sleep=lambda _: None))

    def through(handle):
        with registry(tmp_path) as real, gateway(real, handle) as host:
            connection = Connection(Repository(host, "a/b"), CREDENTIALS, insecure=True, write=True)
            upload.BlobUpload(
                RegistryClient(connection),
                BLOB,
                lambda: iter([DATA[:70_000], DATA[70_000:]]),
                lambda _: None,
            ).run()
            assert ask(f"{real}/a/b", f"blobs/{BLOB.digest}").content == DATA

    return through


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAMATRIX_CACHE", str(tmp_path / "cache"))
    with registry(tmp_path) as host:
        repository = Repository(host, "a/b")
        yield RegistryClient(Connection(repository, CREDENTIALS, insecure=True, write=True))


def test_it_goes_on_from_where_the_registry_says(send):
    """Debian's registry drops a broken upload, so the gateway plays one that keeps a part."""
    kept, lengths = [], []

    def keep_a_part(request):
        if request.command == "PATCH":
            lengths.append(len(body := request.body()))
            if not kept:
                kept.append(body[:100_000])
                request.close_connection = True
                return
            assert request.headers["Content-Range"] == "100000-299999"
            request.body = lambda: kept[0] + body
        if request.command == "GET" and "/uploads/" in request.path:
            request.reply(204, headers={"Range": "0-99999"})
        else:
            request.forward()
        vars(request).pop("body", None)

    send(keep_a_part)
    assert lengths == [300_000, 200_000]


def test_it_starts_again_if_the_registry_does_not_take_the_rest(send):
    ranges = []

    def no_chunks(request):
        if request.command == "GET" and "/uploads/" in request.path:
            request.reply(204, headers={"Range": "0-99999"})
        elif request.command == "PATCH" and len(ranges) < 2:
            ranges.append(request.headers["Content-Range"])
            request.body()
            request.close_connection = True
            if ranges[-1]:
                request.reply(416, headers={"Connection": "close"})
        else:
            request.forward()

    send(no_chunks)
    assert ranges == [None, "100000-299999"]


@pytest.mark.parametrize("breaks", [3, 4])
def test_it_starts_again_a_few_times(send, breaks):
    left = [None] * breaks

    def cut(request):
        if request.command == "PATCH" and left:
            left.pop()
            request.close_connection = True
        else:
            request.forward()

    with pytest.raises(HostError) if breaks > 3 else nullcontext():
        send(cut)
    assert not left


def test_an_upload_that_outlasts_the_registrys_limit_is_not_repeated_and_the_limit_is_named(
    send, monkeypatch
):
    monkeypatch.setitem(LIMITS, "127.0.0.1:*", LayerLimits(upload_seconds=1e-9))
    tries = []

    def cut(request):
        if request.command == "PATCH":
            tries.append(request.body())
            request.close_connection = True
        else:
            request.forward()

    with pytest.raises(HostError, match=r"ends an upload after .*--uploads 1"):
        send(cut)
    assert len(tries) == 1


def test_a_proxy_that_limits_the_size_is_named(send):
    def limit(request):
        request.reply(413, request.body()[:0]) if request.command == "PATCH" else request.forward()

    with pytest.raises(FailedError, match=r"(?s)too large.*client_max_body_size.*of 0\.3 MB"):
        send(limit)


def test_a_layer_over_the_limit_is_refused_before_any_is_sent_and_counts_as_compressed(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDAMATRIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(LIMITS, "127.0.0.1:*", LayerLimits(200_000))
    zeros, noise, seen = store.store_tar([bytes(900_000)]), store.store_tar([DATA]), []
    with (
        registry(tmp_path) as real,
        gateway(real, lambda request: (seen.append(1), request.forward())) as host,
    ):
        client = RegistryClient(
            Connection(Repository(host, "a/b"), CREDENTIALS, insecure=True, write=True)
        )
        with pytest.raises(FailedError, match=r"at most 0\.2 MB in a layer.* is 0\.3 MB"):
            send_layers(client, [zeros, noise])
        assert not seen
        (blob,) = send_layers(client, [zeros], uploads=1)
        assert ask(f"{real}/a/b", f"blobs/{blob.digest}", "HEAD").ok


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
@pytest.mark.parametrize(("free_bytes", "passes"), [(1 << 30, 1), (0, 2)])
def test_a_layer_is_compressed_once_unless_the_disk_is_full(
    tmp_path, monkeypatch, client, compression, free_bytes, passes
):
    monkeypatch.setattr(upload.shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    layer = store.store_tar([DATA])
    layer.compressed = mock.Mock(wraps=layer.compressed)
    (blob,) = send_layers(client, [layer], compression=compression)
    assert layer.compressed.call_count == passes
    stored = ask(client.repository, f"blobs/{blob.digest}").content
    assert uncompressed(io.BytesIO(stored)).read() == DATA
    assert sum(path.stat().st_size > 1000 for path in (tmp_path / "cache").rglob("*.*")) == 1


def test_a_host_that_never_pushed_sends_no_layer_that_the_registry_has(client, capsys):
    layer = store.store_tar([DATA])
    first = send_layers(client, [layer])
    store.path_of(layer.digest, "gblob").unlink()
    assert send_layers(client, [layer]) == first
    assert re.findall(r"sent (\d) of 1", capsys.readouterr().err) == ["1", "0"]


def test_a_slow_push_says_how_far_it_is_without_a_terminal(client, monkeypatch):
    said, finish = Event(), client.finish_upload

    def note(text):
        if "0.3 MB sent so far" in text:
            said.set()

    def finish_late(*arguments):
        assert said.wait(30)
        finish(*arguments)

    monkeypatch.setattr(console, "FIRST_NOTE_SECONDS", 0.01)
    monkeypatch.setattr(console, "NEXT_NOTE_SECONDS", 0.01)
    monkeypatch.setattr(console, "note", note)
    monkeypatch.setattr(client, "finish_upload", finish_late)
    send_layers(client, [store.store_tar([DATA])])
    assert said.is_set()


def test_limits_go_by_the_host():
    assert (
        limits_of("123456789012.dkr.ecr.eu-west-1.amazonaws.com").compressed_bytes == 52_000 << 20
    )
    assert limits_of("registry.test") == LayerLimits()
    assert "needs 27 Mbit/s" in too_slow("a", 2 * 10**9, limits_of("ghcr.io").upload_seconds)
