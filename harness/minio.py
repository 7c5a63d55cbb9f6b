"""A real MinIO server on loopback."""

import contextlib
import http.client
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

from tensorquay.testing.s3 import ACCESS_KEY, SECRET_KEY

STARTUP_SECONDS = 60


@contextlib.contextmanager
def minio_server(certificates=None, *, lean_in=None):
    """Runs the `minio` that is on PATH over a temporary directory, and yields its URL.

    It speaks TLS if given a directory that `harness.certificates` has filled. With `lean_in`, a
    directory for its data, it computes no MD5, which leaves more of the machine to its clients.
    """
    program = shutil.which("minio")
    if program is None:
        raise FileNotFoundError("minio is not on PATH; `make test-all` installs it")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory(prefix="tensorquay-minio-") as home:
        log = Path(home, "log")
        variables = {
            "HOME": home,
            "PATH": os.environ["PATH"],
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_UPDATE": "off",
            # A fixed key lets it serve SSE-S3 and SSE-KMS.
            "MINIO_KMS_SECRET_KEY": "testing-kms-key:" + "A" * 43 + "=",
        }
        command = [program, "server", "--quiet", "--address", address, lean_in or f"{home}/data"]
        if lean_in:
            command.insert(1, "--no-compat")
        if certificates:
            command += ["--certs-dir", str(certificates)]
        with log.open("wb") as output:
            server = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            give_up_at = time.monotonic() + STARTUP_SECONDS
            while not _is_ready(address, certificates):
                if server.poll() is not None or time.monotonic() > give_up_at:
                    raise RuntimeError(f"MinIO did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield f"{'https' if certificates else 'http'}://{address}"
        finally:
            server.kill()
            server.wait()


def empty_trash(data):
    """Frees the objects that were replaced or deleted, which MinIO keeps for five minutes."""
    for entry in Path(data, ".minio.sys/tmp/.trash").glob("*"):
        shutil.rmtree(entry, ignore_errors=True)


def _is_ready(address, certificates):
    if certificates:
        trust = ssl.create_default_context(cafile=Path(certificates, "ca.crt"))
        connection = http.client.HTTPSConnection(address, timeout=5, context=trust)
    else:
        connection = http.client.HTTPConnection(address, timeout=5)
    with contextlib.closing(connection):
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
