"""A mocked S3: moto, served on loopback by a thread of this process. It needs no pytest."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import threading
from collections.abc import Iterator
from typing import Any

from tensorquay import errors
from tensorquay.filesystems.s3 import S3FileSystem
from tensorquay.plugins import registry

ACCESS_KEY = "testing-key"
SECRET_KEY = "testing-secret"


@contextlib.contextmanager
def mocked_s3_server() -> Iterator[str]:
    """Runs a mocked S3, and yields the URI of an empty bucket on it, "s3://name".

    Meanwhile ``s3://`` and the ``AWS_*`` variables point at it, for child processes too.
    ``AWS_ENDPOINT_URL`` has its address.
    """
    with moto_endpoint() as endpoint, mocked_bucket(endpoint) as uri:
        yield uri


@contextlib.contextmanager
def moto_endpoint() -> Iterator[str]:
    """Runs moto on a free port, and yields its URL."""
    try:
        from moto.server import create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server
    except ImportError as cause:
        raise errors.UnimplementedError(
            f"cannot start a mocked S3: {cause}; install tensorquay[testing]"
        ) from cause

    moto = create_backend_app("s3")
    turn = threading.Lock()

    def application(request: dict[str, Any], start_response: Any) -> list[bytes]:
        # moto checks a condition and then writes, so only taking turns makes that atomic.
        if length := int(request.get("CONTENT_LENGTH") or 0):
            request["wsgi.input"] = io.BytesIO(request["wsgi.input"].read(length))
        with turn:
            return list(moto(request, start_response))

    quiet = type("QuietHandler", (WSGIRequestHandler,), {"log": lambda *_: None})
    server = make_server("127.0.0.1", 0, application, threaded=True, request_handler=quiet)
    thread = threading.Thread(target=server.serve_forever, args=(0.05,), name="moto", daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


@contextlib.contextmanager
def mocked_bucket(endpoint: str) -> Iterator[str]:
    """Yields the URI of a new bucket on a test server, with everything pointed at that server.

    The server must accept `ACCESS_KEY` and `SECRET_KEY`. The bucket is emptied afterwards.
    """
    bucket = f"test-{os.urandom(8).hex()}"
    with pointed_at(endpoint):
        library, filesystem = _owner(endpoint)
        library.create_bucket(Bucket=bucket)
    try:
        with pointed_at(endpoint):
            yield f"s3://{bucket}"
    finally:
        with pointed_at(endpoint), contextlib.suppress(errors.Error):
            filesystem.delete_tree(f"s3://{bucket}")


@contextlib.contextmanager
def pointed_at(endpoint: str) -> Iterator[None]:
    """Sends ``s3://`` and every AWS library to `endpoint` with dummy keys, and then undoes that."""

    def replace_variables(values: dict[str, str]) -> dict[str, str]:
        names = [name for name in os.environ if name.startswith("AWS_") or name == "no_proxy"]
        previous = {name: os.environ.pop(name) for name in names}
        os.environ.update(values)
        return previous

    with contextlib.ExitStack() as stack:
        for scheme, origin in registry.registered().items():
            # The built-in one follows the variables; a replacement might reach a real bucket.
            if scheme in ("s3", "s3a") and origin != "built in":
                theirs = registry.get_filesystem(f"{scheme}://")
                stack.callback(registry.register, scheme, theirs, origin, replace=True)
                registry.unregister(scheme)
        unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        variables = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": f"127.0.0.1,{unproxied}" if unproxied else "127.0.0.1",
        }
        stack.callback(replace_variables, replace_variables(variables))
        yield


@functools.lru_cache(maxsize=4)
def _owner(endpoint: str) -> tuple[Any, S3FileSystem]:
    """Clients for making and emptying buckets, kept because they are slow to set up."""
    import botocore.session

    return botocore.session.Session().create_client("s3", endpoint_url=endpoint), S3FileSystem()
