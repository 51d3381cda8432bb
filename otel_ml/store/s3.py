"""A folder on S3."""

from __future__ import annotations

import contextlib
import os
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from otel_ml.store import fork_gate
from otel_ml.store.errors import DamagedData, RunUnreachable
from otel_ml.store.layout import check_name

_MISSING = {"NoSuchKey", "404", "NotFound"}
_WORTH_RETRYING = {408, 409, 429}
_TRIES = 3
_READERS = 8
_PAGE_BYTES = 1 << 20
_PAGES_KEPT = 32


class Refused(RunUnreachable):
    """S3 said no, and would again: trying at once is of no use."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


def import_botocore() -> Any:
    """boto3's own core. boto3 itself starts thread pools, which cannot be imported while Python exits."""
    try:
        import botocore.config
        import botocore.exceptions
        import botocore.session
    except ImportError:
        raise Refused("s3:// needs boto3: pip install 'otel-ml[s3]'") from None
    return botocore


def send_body_at_once(request: Any, **_: object) -> None:
    """`Expect: 100-continue` costs a round trip, and with an empty body it hangs older botocore."""
    del request.headers["Expect"]


class Client:
    """Calls S3, and turns its errors into OSErrors. It connects on first use, and again after a fork."""

    def __init__(self, timeout: float = 20.0, tries: int = _TRIES) -> None:
        self._botocore = import_botocore()
        self._timeout, self._tries = timeout, tries
        self._clients: dict[int, Any] = {}

    def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        """A reply's body comes back as bytes."""
        for attempt in range(1, self._tries):
            try:
                return self._call(operation, arguments)
            except Refused:
                raise
            except RunUnreachable:
                time.sleep(0.1 * 2**attempt)
        return self._call(operation, arguments)

    def list(self, bucket: str, prefix: str, delimiter: str = "", after: str | None = None) -> dict[str, int]:
        """Each key's size. With a delimiter, also the common prefixes, of size zero."""
        found: dict[str, int] = {}
        for page in self.pages(bucket, prefix, delimiter, after):
            found.update((item["Key"], item["Size"]) for item in page.get("Contents", ()))
            found.update((item["Prefix"], 0) for item in page.get("CommonPrefixes", ()))
        # After StartAfter, SeaweedFS can run on past the prefix.
        return {key: size for key, size in found.items() if key.startswith(prefix)}

    def pages(
        self, bucket: str, prefix: str, delimiter: str = "", after: str | None = None
    ) -> Iterator[dict[str, Any]]:
        optional = {name: value for name, value in (("Delimiter", delimiter), ("StartAfter", after)) if value}
        while True:
            yield (page := self.call("list_objects_v2", Bucket=bucket, Prefix=prefix, **optional))
            if not page.get("IsTruncated"):
                return
            optional["ContinuationToken"] = page["NextContinuationToken"]

    def _connect(self) -> Any:
        pid = os.getpid()
        if pid not in self._clients:
            # botocore's retries draw their jitter from the global `random`, which belongs to the user.
            config = self._botocore.config.Config(
                retries={"total_max_attempts": 1, "mode": "legacy"},
                connect_timeout=min(self._timeout, 5.0),
                read_timeout=self._timeout,
            )
            session = self._botocore.session.Session()
            session.set_default_client_config(config)
            session.register("before-sign.s3", send_body_at_once)
            self._clients = {pid: session.create_client("s3")}
        return self._clients[pid]

    def _call(self, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
        errors = self._botocore.exceptions
        where = f"s3://{arguments['Bucket']}/{arguments.get('Key', arguments.get('Prefix'))}"
        try:
            with contextlib.nullcontext() if os.getpid() in self._clients else fork_gate.closed():
                reply: dict[str, Any] = getattr(self._connect(), operation)(**arguments)
            if "Body" in reply:
                with contextlib.closing(reply["Body"]) as body:
                    reply["Body"] = body.read()
        except errors.ClientError as error:
            code = str(error.response.get("Error", {}).get("Code"))
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            if code in _MISSING:
                raise FileNotFoundError(f"there is no {where}") from None
            if (status < 500 and status not in _WORTH_RETRYING and code != "RequestTimeout") or status == 501:
                raise Refused(f"{where}: {error}", code) from None
            raise RunUnreachable(f"{where}: {error}") from None
        except (errors.ConnectionError, errors.HTTPClientError, errors.IncompleteReadError, OSError) as error:
            raise RunUnreachable(f"{where}: {error}") from None
        except (errors.BotoCoreError, ValueError) as error:
            raise Refused(f"{where}: {error}") from None
        return reply


class S3Folder:
    remote = True

    def __init__(self, client: Client, bucket: str, prefix: str) -> None:
        self._client, self._bucket = client, bucket
        self._prefix = f"{prefix.rstrip('/')}/".lstrip("/")
        self.path = f"s3://{bucket}/{self._prefix}".rstrip("/")
        self._pages: OrderedDict[tuple[str, int], bytes] = OrderedDict()

    def child(self, name: str) -> S3Folder:
        return S3Folder(self._client, self._bucket, self._key(name))

    def entries(self, directory: str = "") -> list[str]:
        return [name.rstrip("/") for name in self._list(directory, "/") if name]

    def files(self, directory: str, depth: int = 1) -> dict[str, int]:
        listed = self._list(directory, "").items()
        return {name: size for name, size in listed if name.count("/") == depth - 1 and name[-1:] not in "/"}

    def dated(self, directory: str, prefix: str) -> Iterator[tuple[str, int, float]]:
        above = f"{self._key(directory)}/"
        for page in self._client.pages(self._bucket, above + prefix):
            for item in page.get("Contents", ()):
                yield item["Key"].removeprefix(above), item["Size"], item["LastModified"].timestamp()

    def remove(self, name: str) -> None:
        self._call("delete_object", name)

    def size(self, name: str) -> int:
        return int(self._call("head_object", name)["ContentLength"])

    def exists(self, name: str) -> bool:
        try:
            self.size(name)
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str, limit: int) -> bytes:
        data = self._get(name, 0, limit + 1)
        if len(data) > limit:
            raise DamagedData(f"a file of more than {limit} bytes")
        return data

    def read_each(self, names: Sequence[str], limit: int) -> Iterator[bytes | Exception]:
        from concurrent.futures import ThreadPoolExecutor

        def read(name: str) -> bytes | Exception:
            try:
                return self.read(name, limit)
            except (OSError, DamagedData) as error:
                return error

        for first in range(0, len(names), 8 * _READERS):
            with ThreadPoolExecutor(_READERS) as pool:
                batch = list(pool.map(read, names[first : first + 8 * _READERS]))
            yield from batch

    def read_range(self, name: str, start: int, length: int) -> bytes:
        """A request costs more than a megabyte does, so small reads fetch their neighbours too."""
        page, offset = divmod(start, _PAGE_BYTES)
        if offset + length > _PAGE_BYTES:
            return self._get(name, start, length)
        data = self._pages.pop((name, page), b"")
        if len(data) < offset + length:
            data = self._get(name, page * _PAGE_BYTES, _PAGE_BYTES)
        self._pages[name, page] = data
        if len(self._pages) > _PAGES_KEPT:
            self._pages.popitem(last=False)
        return data[offset : offset + length]

    def put(self, name: str, data: bytes) -> None:
        self._call("put_object", name, Body=data)

    def put_parts(self, name: str, parts: Iterator[bytes]) -> None:
        """Upload a file too large for one request, or for memory."""
        upload = self._call("create_multipart_upload", name)["UploadId"]
        try:
            done = []
            for number, part in enumerate(parts, 1):
                reply = self._call("upload_part", name, UploadId=upload, PartNumber=number, Body=part)
                done.append({"PartNumber": number, "ETag": reply["ETag"]})
            self._call("complete_multipart_upload", name, UploadId=upload, MultipartUpload={"Parts": done})
        except OSError:
            with contextlib.suppress(OSError):
                self._call("abort_multipart_upload", name, UploadId=upload)
            raise

    def create(self, name: str, data: bytes) -> bool:
        try:
            self._call("put_object", name, Body=data, IfNoneMatch="*")
        except Refused as error:
            if error.code not in ("PreconditionFailed", "NotImplemented"):
                raise
            # A store without conditional writes gets the nearest thing.
            if error.code == "PreconditionFailed" or self.exists(name):
                return False
            self.put(name, data)
        return True

    def _get(self, name: str, start: int, length: int) -> bytes:
        try:
            return bytes(self._call("get_object", name, Range=f"bytes={start}-{start + length - 1}")["Body"])
        except Refused as error:
            if error.code == "InvalidRange":
                return b""
            if error.code == "NoSuchBucket":
                raise FileNotFoundError(str(error)) from None
            raise

    def _list(self, directory: str, delimiter: str) -> dict[str, int]:
        prefix = f"{self._key(directory)}/" if directory else self._prefix
        try:
            keys = self._client.list(self._bucket, prefix, delimiter)
        except Refused as error:
            if error.code != "NoSuchBucket":
                raise
            return {}
        return {key.removeprefix(prefix): size for key, size in keys.items()}

    def _call(self, operation: str, name: str, **arguments: Any) -> dict[str, Any]:
        return self._client.call(operation, Bucket=self._bucket, Key=self._key(name), **arguments)

    def _key(self, name: str) -> str:
        if name:
            check_name(name)
        return self._prefix + name
