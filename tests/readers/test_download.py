import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from csslib.errors import UserError
from csslib.readers import benchmarks
from csslib.readers.benchmarks import Archive, fetch_archive


def build_tar(name="set/a.txt", link=None):
    buffer, member = io.BytesIO(), tarfile.TarInfo(name)
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(member)
    return buffer.getvalue()


def build_zip(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, failure = self.server, self.server.failure
        server.requests += 1
        body = b"<html>Down for maintenance</html>" if failure == "page" else server.body
        self.send_response(404 if failure == "gone" else 200)
        if failure != "cut unannounced":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:100] if failure else body)
        if failure == "stall":
            server.done.wait(5)

    def log_message(self, *_):
        pass


class Host(ThreadingHTTPServer):
    failure, requests = None, 0

    def serve_archive(self, body, name="set.tar"):
        self.body = body
        return Archive(f"http://127.0.0.1:{self.server_port}/{name}", hashlib.md5(body).hexdigest(), "set")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CSSLIB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def host(cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Host(("127.0.0.1", 0), Handler) as server:
        server.done = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.done.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("body", "name"), [(build_tar(), "set.tar"), (build_zip("set/a.txt"), "set.zip")], ids=["tar", "zip"]
)
def test_an_archive_is_fetched_once_and_kept(host, cache, body, name):
    archive = host.serve_archive(body, name)
    assert fetch_archive(archive) == fetch_archive(archive) == cache / "set"
    (cache / "set").rename(cache / "moved")
    assert (fetch_archive(archive) / "a.txt").exists()
    assert host.requests == 1


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("stall", "timed out"),
        ("cut", "Could not download"),
        ("cut unannounced", "does not match"),
        ("page", "does not match"),
        ("gone", "404"),
    ],
)
def test_a_failing_host_leaves_no_partial_file(host, cache, monkeypatch, failure, cause):
    archive, host.failure = host.serve_archive(build_tar()), failure
    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"{cause}.*save it as .*set.tar"):
        patch.setattr(benchmarks, "TIMEOUT_SECONDS", 0.3 if failure == "stall" else 10)
        fetch_archive(archive)
    assert [path.name for path in cache.iterdir() if path.suffix != ".lock"] == []
    host.failure = None
    assert (fetch_archive(archive) / "a.txt").exists()


def test_a_cached_archive_with_another_checksum_is_kept_but_not_extracted(host, cache):
    cache.mkdir()
    (cache / "set.tar").write_bytes(build_tar())
    with pytest.raises(UserError, match="set.tar has the checksum"):
        fetch_archive(replace(host.serve_archive(build_tar()), md5="0" * 32))
    assert (cache / "set.tar").read_bytes() == build_tar() and not (cache / "set").exists()


@pytest.mark.parametrize(
    "body", [build_tar("../../escaped"), build_tar(link="../../.."), b"no tar"], ids=["up", "link", "bad"]
)
def test_a_tar_cannot_write_outside_its_directory_and_is_kept(host, cache, body):
    with pytest.raises(UserError, match="Could not extract"):
        fetch_archive(host.serve_archive(body))
    assert {path.name for path in cache.parent.rglob("*") if path.suffix != ".lock"} == {"cache", "set.tar"}


def test_a_zip_cannot_write_outside_its_directory(host, cache):
    fetch_archive(host.serve_archive(build_zip("set/a.txt", "../../escaped", str(cache.parent / "escaped")), "set.zip"))
    assert list(cache.parent.rglob("escaped")) == []


def test_a_cache_that_cannot_be_made(host, cache):
    cache.write_text("a file")
    with pytest.raises(UserError, match="CSSLIB_CACHE"):
        fetch_archive(host.serve_archive(build_tar()))
