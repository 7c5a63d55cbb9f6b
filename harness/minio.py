"""A real MinIO server on loopback."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tensorquay.testing.s3 import ACCESS_KEY, SECRET_KEY

STARTUP_SECONDS = 60


@contextlib.contextmanager
def minio_server():
    """Runs the `minio` that is on PATH over a temporary directory, and yields its URL."""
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
        command = [program, "server", "--quiet", "--address", address, f"{home}/data"]
        with log.open("wb") as output:
            server = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            give_up_at = time.monotonic() + STARTUP_SECONDS
            while not _is_ready(address):
                if server.poll() is not None or time.monotonic() > give_up_at:
                    raise RuntimeError(f"MinIO did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield f"http://{address}"
        finally:
            server.kill()
            server.wait()


def _is_ready(address):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=5)) as connection:
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
