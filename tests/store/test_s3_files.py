import base64
import hashlib
import os
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.store.making import add_run, cli, paths_in
from tests.support import program
from trainprint.core.errors import StoreError, UsageError
from trainprint.store import s3_files
from trainprint.store.store import Store, run_path


@contextmanager
def serving(answer, tls=None):
    """A loopback server whose `answer(request)` gives a status, headers and a body. Yields it with its requests."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def respond(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append(self.path)
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_HEAD = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def files_at(endpoint):
    return Store(f"s3://bucket/store?endpoint_override={endpoint}").files


def test_both_kinds_of_store_keep_one_contract(any_store, tmp_path, monkeypatch):
    files = any_store.files
    files.require_writable()
    assert files.names("a") == files.walk("a") == [] and not files.exists("a/one")
    with pytest.raises(FileNotFoundError):
        files.open("a/one")
    (tmp_path / "content").write_bytes(b"second")
    assert files.create("a/one", b"first") and files.create("a/b/two", tmp_path / "content")
    assert not files.create("a/one", b"other") and not files.create("a/one", tmp_path / "content")
    assert files.create("a/.hidden", b"")
    assert files.names("a") == ["b", "one"] and files.exists("a/one")
    assert [entry[:2] for entry in files.walk("a")] == [("a/.hidden", 0), ("a/b/two", 6), ("a/one", 5)]
    for most_held in (100, 0):
        monkeypatch.setattr(s3_files, "_MAX_BUFFERED_BYTES", most_held)
        with files.open("a/one") as file:
            assert (file.seek(0, os.SEEK_END), file.seek(2), file.read()) == (5, 2, b"rst")
    files.delete("a/one")
    files.delete("a/one")
    assert not files.exists("a/one") and files.create("a/one", b"anew")


def test_the_commands_work_on_s3_and_store_no_key(s3_url, store, tmp_path, aws_keys):
    remote = Store(s3_url)
    old, kept = add_run(remote, bits=1, days_old=9), add_run(remote, days_old=9)
    remote.add_logs(old.run, {"log": b"text"})
    assert cli(remote, "baseline", "promote", kept.run).code == 0
    assert cli(remote, "export", "--all", "-o", tmp_path / "all.zip").code == 0
    assert cli(remote, "prune", "--older-than", "1d", "--json").json["runs"] == [old.run]
    assert not any(old.run in path for path in paths_in(remote))
    assert cli(remote, "import", tmp_path / "all.zip", "--json").json["runs"] == [old.run]
    assert cli(remote, "verify").code == 0
    stored = b"".join(remote.read_bytes(path, 1 << 20) for path in paths_in(remote))
    assert not any(key.encode() in stored for key in aws_keys.values())
    content = remote.read_bytes(run_path(old.run), 1 << 20)
    remote.files.delete(run_path(old.run))
    remote.files.create(run_path(old.run), content[:-9])
    found = cli(remote, "verify")
    assert found.code == 3 and f"{s3_url.split('?')[0]}/{run_path(old.run)} is damaged" in found.out


def test_wrong_keys_are_an_error_and_not_an_empty_store(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    listed = cli(s3_url, "runs")
    assert listed.code == 3 and "cannot read the store" in listed.err and "hunter2" not in listed.err
    with pytest.raises(StoreError, match="cannot write to the store"):
        Store(s3_url).files.require_writable()


def test_a_server_that_ignores_the_condition_is_refused_before_any_write(aws_keys):
    with (
        serving(lambda _: (200, {}, b"")) as (endpoint, seen),
        pytest.raises(StoreError, match="ignores If-None-Match"),
    ):
        files_at(endpoint).create("baselines/a", b"")
    assert set(seen) == {"/bucket/store/.conditional-put"}


def test_a_conflict_is_tried_again_and_a_lost_answer_is_still_a_creation(aws_keys):
    statuses, writer = [412, 409, 500, 412], {}

    def answer(request):
        if request.command == "HEAD":
            return 200, writer, b""
        writer["x-amz-meta-writer"] = request.headers["x-amz-meta-writer"]
        return statuses.pop(0), {}, b""

    with serving(answer) as (endpoint, _):
        assert files_at(endpoint).create("a", b"") and not statuses


def test_a_write_outlasts_throttling_and_a_deletion_and_has_a_checksum(aws_keys, monkeypatch):
    monkeypatch.setattr(s3_files, "_TRIES", 1)
    statuses, checksums = [412, 503, 503, 412, 404, 200], []

    def answer(request):
        checksums.append(request.headers["Content-MD5"])
        return statuses.pop(0), {}, b""

    with serving(answer) as (endpoint, _):
        assert files_at(endpoint).create("a", b"content") and not statuses
    assert base64.b64decode(checksums[-1]) == hashlib.md5(b"content").digest()


def test_reads_go_through_the_proxy_that_writes_take(aws_keys, monkeypatch):
    logins = set()

    def answer(request):
        logins.add(request.headers["Proxy-Authorization"])
        return 412 if request.command == "PUT" else 200, {}, b""

    with serving(answer) as (endpoint, direct), serving(answer) as (proxy, proxied):
        monkeypatch.setenv("http_proxy", proxy.replace("//", "//me:p%40ss@"))
        files_at(endpoint).require_writable()
        assert files_at(endpoint).exists("a") and not direct
        assert proxied == [f"{endpoint}/bucket/store/{name}" for name in (".conditional-put", "a")]
        assert logins == {f"Basic {base64.b64encode(b'me:p@ss').decode()}"}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert files_at(endpoint).exists("a") and direct == ["/bucket/store/a"]


def test_reads_trust_the_certificates_that_writes_do(aws_keys, monkeypatch, tmp_path):
    pem = tmp_path / "server.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
    with serving(lambda _: (200, {}, b""), tls) as (endpoint, _):
        assert files_at(endpoint).exists("a")


def test_a_key_that_the_server_quotes_is_not_shown(aws_keys):
    body = f"<Error><Code>AccessDenied</Code><Message>not {' '.join(aws_keys.values())}</Message></Error>".encode()
    with serving(lambda _: (403, {}, body)) as (endpoint, _):
        for attempt in (files_at(endpoint).require_writable, lambda: files_at(endpoint).names("runs")):
            with pytest.raises(StoreError, match=r"not \*\*\* \*\*\*"):
                attempt()


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/a",
        "s3://key:hunter2/x@bucket/a",
        "s3://bucket/a?secret_key=hunter2",
        "s3://bucket/a?endpoint_override=key:hunter2%40127.0.0.1",
        "s3://key:hunter2",
        "s3://bucket/../hunter2",
        "s3://",
    ],
)
def test_bad_urls_are_refused_unquoted(url, aws_keys):
    with pytest.raises(UsageError) as refusal:
        Store(url)
    assert "hunter2" not in str(refusal.value)


def test_instance_metadata_is_asked_only_on_request(s3_url, aws_keys, monkeypatch):
    url = s3_url.replace("&region=us-east-1", "")
    with serving(lambda _: (404, {}, b"")) as (endpoint, seen):
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", endpoint)
        # In a process of its own, since pyarrow reads that address once.
        subprocess.run([sys.executable, "-m", "trainprint", "runs", "--store", url], check=True, capture_output=True)
        for name in aws_keys:
            monkeypatch.delenv(name)
        with pytest.raises(UsageError, match="no keys"):
            Store(url)
        assert seen == []
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        with pytest.raises(UsageError, match="no keys"):
            Store(url)
        assert seen


def test_a_fleet_is_judged_and_cleared_on_s3(s3_url):
    for node, bits in zip("abc", "xxy", strict=True):
        add_run(Store(s3_url), node=node, bits=bits)
    assert cli(s3_url, "fleet", "check", "--json").json["drain"] == ["c"]
    assert cli(s3_url, "fleet", "clear", "c", "--reason", "repaired").code == 0
    assert cli(s3_url, "fleet", "check", "--json").json["verdict"] == "match"
