"""Finding the multipart uploads that were neither completed nor aborted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from urllib.parse import unquote_plus

from tensorquay.filesystems.records import StagedWrite
from tensorquay.filesystems.s3 import lookup
from tensorquay.filesystems.s3.client import Client, Reply
from tensorquay.filesystems.s3.locations import Location

_ACTION = "list the uploads under"


def open_uploads(client: Client, directory: Location) -> Iterator[StagedWrite]:
    """`FileSystem.list_staged`."""
    uploads, is_amazon = _list(client, directory, directory.prefix)
    if not is_amazon and not (uploads and directory.prefix):
        # MinIO takes a prefix for one whole key, and with no prefix it lists every bucket's
        # uploads. So that listing only suggests the keys to ask about.
        everything = _list(client, directory, "")[0] if directory.prefix else uploads
        keys = {item["Key"] for item in everything if item["Key"].startswith(directory.prefix)}
        uploads = [
            upload
            for key in sorted(keys)
            for upload in _list(client, directory, key)[0]
            if upload["Key"] == key
        ]
    for upload in uploads:
        if upload["Key"].startswith(directory.prefix):
            begun = lookup.nanoseconds(upload.get("Initiated"))
            uri = directory.with_key(upload["Key"]).uri
            yield StagedWrite(uri, begun, upload_id=upload["UploadId"])


def _list(client: Client, directory: Location, prefix: str) -> tuple[list[Reply], bool]:
    """What the store lists for `prefix`, and whether it is Amazon's."""
    uploads: list[Reply] = []
    markers: dict[str, str] = {}
    while True:
        page = client.call(
            "ListMultipartUploads", _ACTION, directory, Prefix=prefix, EncodingType="url", **markers
        )
        # XML cannot carry every key, and botocore decodes only the listings of objects.
        decode: Callable[[str], str] = unquote_plus if page.get("EncodingType") == "url" else str
        uploads += ({**item, "Key": decode(item["Key"])} for item in page.get("Uploads", ()))
        if not page.get("IsTruncated"):
            return uploads, page["ResponseMetadata"]["HTTPHeaders"].get("server") == "AmazonS3"
        previous = markers
        markers = {"KeyMarker": decode(page.get("NextKeyMarker", ""))}
        if upload_id := page.get("NextUploadIdMarker"):  # a directory bucket has none
            markers["UploadIdMarker"] = upload_id
        if markers == previous or not any(markers.values()):
            raise lookup.endless(_ACTION, directory.uri)
