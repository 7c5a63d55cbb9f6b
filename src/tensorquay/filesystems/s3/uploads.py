"""Creating one object, with a single request or from parts.

A reply can be lost after its request took effect, and the repeat then fails on the writer's own
work. So every object carries its writer's random token, which settles whose it is.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorquay import errors, metrics
from tensorquay.filesystems.s3 import lookup
from tensorquay.filesystems.s3.bodies import RequestBody
from tensorquay.filesystems.s3.client import Client, Reply
from tensorquay.filesystems.s3.failures import CONFLICT, service_code
from tensorquay.filesystems.s3.locations import Location

CREATE_ONLY = {"IfNoneMatch": "*"}

_TOKEN = "tensorquay-writer"
_REFUSALS = (CONFLICT, "NoSuchKey", "PreconditionFailed", "SlowDown")  # these changed nothing
_INHERITED = (
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
)


class Upload:
    """One try at creating an object. Parts may be sent from any number of threads."""

    def __init__(
        self,
        client: Client,
        location: Location,
        condition: Mapping[str, str] | None = None,
        *,
        like: Reply | None = None,
        checksums: bool = True,
    ) -> None:
        """`like` is the description of an object whose content type and metadata carry over."""
        like = like or {}
        self.cancelled = threading.Event()
        """Once set, parts in flight stop early and no more are sent."""
        self.in_doubt = False
        """Whether a request to publish went unanswered, and so may have taken effect."""
        self._client = client
        self._location = location
        self._condition = dict(condition or {})
        self._checksums = checksums and client.checksums
        self._token = os.urandom(16).hex()
        self._attributes = {
            **{name: like[name] for name in _INHERITED if like.get(name)},
            **client.settings.storage_parameters(),
            "Metadata": {
                **{name.lower(): value for name, value in like.get("Metadata", {}).items()},
                _TOKEN: self._token,
            },
        }
        if "IfMatch" in self._condition:  # a rewrite in place must not weaken the encryption
            for names in (("StorageClass",), ("ServerSideEncryption", "SSEKMSKeyId")):
                if names[0] not in self._attributes:
                    self._attributes.update({name: like[name] for name in names if name in like})
        self._lock = threading.Lock()
        self._id: str | None = None
        self._parts: dict[int, Reply] = {}

    def put(self, buffers: Sequence[memoryview]) -> None:
        """Publishes the whole object with one request."""
        with self._body(buffers) as body:
            self._commit("PutObject", **body, **self._attributes)

    def send_part(self, number: int, buffers: Sequence[memoryview]) -> None:
        with self._body(buffers) as body:
            reply = self._call("UploadPart", PartNumber=number, UploadId=self._start(), **body)
        del body["Body"]
        self._parts[number] = {"ETag": reply["ETag"], **body}

    def copy_part(self, number: int, source: Location, etag: str, start: int, end: int) -> None:
        """Takes a part from one version of an object. The upload must have no checksums."""
        reply = self._call(
            "UploadPartCopy",
            PartNumber=number,
            CopySource={"Bucket": source.bucket, "Key": source.key},
            CopySourceIfMatch=etag,
            CopySourceRange=f"bytes={start}-{end - 1}",
            UploadId=self._start(),
        )
        self._parts[number] = {"ETag": reply["CopyPartResult"]["ETag"]}

    def complete(self) -> None:
        """Publishes the parts, all of which have arrived."""
        parts = [{"PartNumber": number, **self._parts[number]} for number in sorted(self._parts)]
        self._commit("CompleteMultipartUpload", UploadId=self._id, MultipartUpload={"Parts": parts})
        self._id = None

    def abort(self) -> None:
        """Drops the parts. None may be in flight, or it could outlive this."""
        upload_id, self._id = self._id, None
        if upload_id is not None:
            abort_upload(self._client, self._location, upload_id)

    def _start(self) -> str:
        with self._lock:
            if self._id is None:
                algorithm = {"ChecksumAlgorithm": "CRC32C"} if self._checksums else {}
                reply = self._call("CreateMultipartUpload", **self._attributes, **algorithm)
                self._id = reply["UploadId"]
            return self._id

    def _call(self, operation: str, **parameters: Any) -> Reply:
        return self._client.call(
            operation, "write", self._location, self.cancelled, Key=self._location.key, **parameters
        )

    @contextlib.contextmanager
    def _body(self, buffers: Sequence[memoryview]) -> Iterator[dict[str, Any]]:
        """The parameters that carry `buffers`, for one request and its repeats."""
        body = RequestBody(buffers, self.cancelled)
        try:
            yield {"Body": body, **({"ChecksumCRC32C": body.checksum()} if self._checksums else {})}
        finally:
            body.release()
        metrics.S3_BYTES.add(len(body), direction="write")

    def _commit(self, operation: str, **parameters: Any) -> None:
        location = self._location
        parameters.update(self._condition, Bucket=location.bucket, Key=location.key)

        def attempt(send: Callable[..., Reply]) -> None:
            try:
                send(**parameters)
            except Exception as cause:
                code = service_code(cause)
                self.in_doubt |= code not in _REFUSALS
                if code == CONFLICT and self._id:  # repeating the request cannot help
                    raise errors.WriteConflictError(
                        f"cannot write {location.uri}: another write to it got in the way "
                        f"({CONFLICT}); write it again"
                    ) from cause
                raise

        try:
            self._client.run(operation, "write", location.uri, attempt)
        except (errors.AbortedError, errors.NotFoundError) as refusal:
            self._settle(refusal)

    def _settle(self, refusal: errors.Error) -> None:
        """Returns if the object is ours in spite of `refusal`, and raises otherwise."""
        uri = self._location.uri
        taken = service_code(refusal) == "PreconditionFailed"
        try:
            present = lookup.head(self._client, self._location, "confirm the write of")
        except errors.PermissionDeniedError:
            if self.in_doubt:
                raise
            present = None
        if present:
            metadata = {name.lower(): text for name, text in present.get("Metadata", {}).items()}
            if metadata.get(_TOKEN) == self._token:
                return
        if self._condition == CREATE_ONLY and (present or taken):
            raise errors.AlreadyExistsError(f"cannot create {uri}: it exists") from refusal
        if self._condition and (taken or service_code(refusal) == "NoSuchKey"):
            raise errors.AbortedError(
                f"cannot write {uri}: another writer has changed it; open it again"
            ) from refusal
        raise refusal


def abort_upload(client: Client, location: Location, upload_id: str) -> None:
    """Removes a multipart upload, if it is still there."""
    try:
        client.call(
            "AbortMultipartUpload",
            "abort the upload of",
            location,
            Key=location.key,
            UploadId=upload_id,
        )
    except errors.Error as error:
        if service_code(error) != "NoSuchUpload":
            raise
