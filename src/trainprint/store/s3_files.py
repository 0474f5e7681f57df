"""A store in an S3 bucket. pyarrow reads and lists; botocore finds the keys and writes, as pyarrow has no
conditional PUT.
"""

import base64
import hashlib
import io
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast
from urllib.parse import parse_qsl, unquote, urlsplit

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.utils import get_environ_proxies
from pyarrow import fs

from trainprint.core.errors import StoreError, UsageError
from trainprint.store.files import Entry, Listing

_OPTIONS = ("endpoint_override", "scheme", "region")
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_PROBE = ".conditional-put"
_CONFLICT_TRIES = 8
_TRIES = 3
_CONNECT_SECONDS = 10
_READ_SECONDS = 60
_MAX_BUFFERED_BYTES = 1 << 24


class S3Files:
    def __init__(self, url: str) -> None:
        self._bucket, self._prefix, options = _parse(url)
        self.location = url
        self._conditions_hold = False
        self._keys: Any = None
        self._filesystem: Any = None
        with self._explained("open"):
            session = botocore.session.get_session()
            if os.environ.get(_NO_METADATA, "").lower() != "false":
                session.get_component("credential_provider").remove("iam-role")
            self._credentials = session.get_credentials()
            if self._credentials is None:
                raise UsageError(
                    f"no keys for the store '{url}'. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
                    f"{_NO_METADATA}=false allows an instance's role."
                )
            endpoint = options.get("endpoint_override")
            if endpoint and "://" not in endpoint:
                endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
            region = options.get("region") or os.environ.get("AWS_REGION") or session.get_config_variable("region")
            config = Config(
                connect_timeout=_CONNECT_SECONDS,
                read_timeout=_READ_SECONDS,
                retries={"mode": "standard", "total_max_attempts": _TRIES},
                # Many S3 servers lack the newer checksums, and our files carry their own.
                request_checksum_calculation="when_required",
            )
            self._client = session.create_client("s3", region or "us-east-1", endpoint_url=endpoint, config=config)
            self._ca_bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")

    def open(self, path: str) -> BinaryIO:
        with self._explained("read"):
            file = self._reader().open_input_file(self._address(path))
            if file.size() > _MAX_BUFFERED_BYTES:
                return cast(BinaryIO, file)
            with file:
                return io.BytesIO(file.read())

    def create(self, path: str, content: bytes | Path) -> bool:
        if not self._conditions_hold:
            self.require_writable()
        if isinstance(content, Path) and self.exists(path):
            return False
        token = uuid.uuid4().hex
        with self._explained("write to"):
            for _ in range(_CONFLICT_TRIES):
                if self._put_if_absent(path, content, token):
                    return True
                try:
                    # If the answer to a first try was lost, the file in the way is our own.
                    found = self._client.head_object(Bucket=self._bucket, Key=self._prefix + path)
                    return token in found["Metadata"].values()
                except ClientError as error:
                    # The file in the way may have been deleted since.
                    if _status(error) != 404:
                        raise
        raise self._conflict_error(path)

    def exists(self, path: str) -> bool:
        with self._explained("read"):
            return bool(self._reader().get_file_info(self._address(path)).type != fs.FileType.NotFound)

    def names(self, folder: str) -> list[str]:
        names = {found.base_name for found in self._list(folder, recursive=False)}
        return sorted(name for name in names if not name.startswith("."))

    def listing(self, folder: str) -> Listing:
        found = self._list(folder, recursive=False)
        files = {each.base_name: each for each in found if each.is_file}

        def entry(name: str) -> Entry | None:
            file = files.get(name)
            return Entry(f"{folder}/{name}", file.size, file.mtime.timestamp()) if file else None

        return Listing(list({each.base_name for each in found}), entry)

    def walk(self, folder: str) -> list[Entry]:
        files = (found for found in self._list(folder, recursive=True) if found.is_file)
        root = len(f"{self._bucket}/{self._prefix}")
        return sorted(Entry(found.path[root:], found.size, found.mtime.timestamp()) for found in files)

    def delete(self, path: str) -> None:
        with self._explained("delete from"):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + path)

    def require_writable(self) -> None:
        with self._explained("write to"):
            if self._put_if_absent(_PROBE, b"", "probe") and self._put_if_absent(_PROBE, b"", "probe"):
                raise StoreError(
                    f"the server of the store '{self.location}' ignores If-None-Match, so writers would overwrite "
                    "each other's baselines. Use one that has conditional writes."
                )
        self._conditions_hold = True

    def _put_if_absent(self, path: str, content: bytes | Path, token: str) -> bool:
        request = {"Bucket": self._bucket, "Key": self._prefix + path, "Metadata": {"writer": token}}
        for attempt in range(1, _CONFLICT_TRIES + 1):
            try:
                with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as body:
                    self._client.put_object(Body=body, ContentMD5=_md5(body), IfNoneMatch="*", **request)
                return True
            except ClientError as error:
                if _status(error) == 412:
                    return False
                is_throttled = _status(error) == 503 and attempt < _CONFLICT_TRIES
                if _status(error) != 409 and not is_throttled:
                    raise
            # Another PUT of this name is under way and may yet fail, or a whole fleet is writing at once.
            time.sleep(0.025 * 2**attempt)
        raise self._conflict_error(path)

    def _conflict_error(self, path: str) -> StoreError:
        return StoreError(f"cannot write to the store '{self.location}': other writes of {path} keep conflicting")

    def _list(self, folder: str, *, recursive: bool) -> list[Any]:
        with self._explained("read"):
            selector = fs.FileSelector(self._address(folder), allow_not_found=True, recursive=recursive)
            return list(self._reader().get_file_info(selector))

    def _address(self, path: str) -> str:
        return f"{self._bucket}/{self._prefix}{path}".rstrip("/")

    def _reader(self) -> Any:
        """Return pyarrow's file system. It is told everything, so it looks nothing up. New keys renew it."""
        keys = self._credentials.get_frozen_credentials()
        if keys != self._keys:
            endpoint = urlsplit(self._client.meta.endpoint_url)
            is_amazon = (endpoint.hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn"))
            with _metadata_switched_off():
                self._filesystem = fs.S3FileSystem(
                    access_key=keys.access_key,
                    secret_key=keys.secret_key,
                    session_token=keys.token,
                    region=self._client.meta.region_name,
                    scheme=endpoint.scheme,
                    endpoint_override=endpoint.netloc + endpoint.path.rstrip("/"),
                    force_virtual_addressing=is_amazon and "." not in self._bucket,
                    connect_timeout=_CONNECT_SECONDS,
                    request_timeout=_READ_SECONDS,
                    retry_strategy=fs.AwsStandardS3RetryStrategy(_TRIES),
                    tls_ca_file_path=self._ca_bundle,
                    proxy_options=_proxy_for(self._client.meta.endpoint_url),
                )
            self._keys = keys
        return self._filesystem

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, BotoCoreError, ClientError) as error:
            if isinstance(error, UsageError) or (verb == "read" and isinstance(error, FileNotFoundError)):
                raise
            raise StoreError(f"cannot {verb} the store '{self.location}': {self._without_keys(str(error))}") from None

    def _without_keys(self, text: str) -> str:
        """Remove the access keys from a message, since a server may quote a key that it refuses."""
        known = vars(getattr(self, "_credentials", None) or self)
        for name in ("access_key", "secret_key", "token", "_access_key", "_secret_key", "_token"):
            if known.get(name):
                text = text.replace(known[name], "***")
        return re.sub(r"://[^/\s]*@", "://***@", text)


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _md5(body: io.BufferedIOBase) -> str:
    """Return the one checksum that every S3 server knows. A bucket with Object Lock refuses a PUT without any."""
    digest = hashlib.file_digest(body, lambda: hashlib.md5(usedforsecurity=False)).digest()
    body.seek(0)
    return base64.b64encode(digest).decode()


def _proxy_for(endpoint: str) -> dict[str, Any] | None:
    """Return the proxy that botocore takes from the environment, which pyarrow does not read."""
    if not (url := get_environ_proxies(endpoint).get(urlsplit(endpoint).scheme)):
        return None
    proxy = urlsplit(url if "://" in url else f"http://{url}")
    port = proxy.port or (443 if proxy.scheme == "https" else 80)
    login = {"username": unquote(proxy.username or ""), "password": unquote(proxy.password or "")}
    return {"scheme": proxy.scheme, "host": proxy.hostname or "", "port": port, **login}


def _parse(url: str) -> tuple[str, str, dict[str, str]]:
    """Return the bucket, the key prefix and the options. An error never quotes the URL, which may hold a secret."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise UsageError("the store's URL must look like s3://bucket/folder") from None
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if "@" in url or "@" in unquote(parts.query):
        raise UsageError("keys do not belong in the store's URL. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    if not set(options) <= set(_OPTIONS) or options.get("scheme", "https") not in ("http", "https"):
        raise UsageError("the store's URL takes only the options endpoint_override, scheme (http or https) and region")
    folders = [name for name in unquote(parts.path).split("/") if name]
    if not re.fullmatch(r"[\w.-]{1,255}", parts.netloc) or parts.fragment or {".", ".."} & set(folders):
        raise UsageError("the store's URL must look like s3://bucket/folder")
    return parts.netloc, "".join(f"{name}/" for name in folders), options


@contextmanager
def _metadata_switched_off() -> Iterator[None]:
    """Keep pyarrow's client from asking the instance for a region, which it may do even when given one."""
    before = os.environ.get(_NO_METADATA)
    os.environ[_NO_METADATA] = "true"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_NO_METADATA, None)
        else:
            os.environ[_NO_METADATA] = before
