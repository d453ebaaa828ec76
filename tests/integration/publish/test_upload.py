"""Uploads that break off, against a real registry behind a gateway."""

import random
from contextlib import nullcontext

import pytest

from cudamatrix.errors import HostError
from cudamatrix.publish.registry import upload
from cudamatrix.publish.registry.client import Descriptor
from cudamatrix.publish.registry.connection import Connection
from cudamatrix.publish.registry.login import Login
from cudamatrix.publish.registry.repository import Repository
from support.registries import PASSWORD, USER, ask, gateway, registry

DATA = random.Random(0).randbytes(300_000)
BLOB = Descriptor.of("application/octet-stream", DATA)


@pytest.fixture
def send(tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "_PAUSES", (0, 0))

    def through(handle):
        with registry(tmp_path) as real, gateway(real, handle) as host:
            connection = Connection(Repository(host, "a/b"), Login(USER, PASSWORD), insecure=True, write=True)
            upload.Upload(connection, BLOB, lambda: iter([DATA[:70_000], DATA[70_000:]]), lambda _: None).run()
            assert ask(f"{real}/a/b", f"blobs/{BLOB.digest}").content == DATA

    return through


def test_it_goes_on_from_where_the_registry_says(send):
    """Debian's registry drops a broken upload, so the gateway plays one that keeps what has arrived."""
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


@pytest.mark.parametrize("breaks", [2, 3])
def test_it_starts_again_a_few_times(send, breaks):
    left = [None] * breaks

    def cut(request):
        if request.command == "PATCH" and left:
            left.pop()
            request.close_connection = True
        else:
            request.forward()

    with pytest.raises(HostError) if breaks > 2 else nullcontext():
        send(cut)
    assert not left
