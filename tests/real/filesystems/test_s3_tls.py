"""Real endpoints speak TLS, over which botocore would switch to checksum trailers."""

import datetime
import ipaddress

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import tensorquay as tq
from harness.minio import minio_server
from tensorquay import errors
from tensorquay.filesystems.s3 import S3FileSystem, sessions
from tensorquay.testing.s3 import pointed_at


def write_certificate(directory):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=loopback")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (directory / "public.crt").write_bytes(certificate.public_bytes(pem))
    (directory / "private.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


def test_tensors_cross_tls_with_plain_headers_once_the_server_is_trusted(tmp_path, monkeypatch):
    write_certificate(tmp_path)
    sent = []
    connect = sessions.connect

    def connect_and_watch(settings):
        client = connect(settings)
        client.meta.events.register("before-send.s3", lambda request, **_: sent.append(request))
        return client

    monkeypatch.setattr(sessions, "connect", connect_and_watch)
    weights = np.random.default_rng(0).integers(0, 1 << 32, 5_000_000, np.uint32)
    with (
        minio_server(tmp_path) as endpoint,
        pointed_at(endpoint),
        pytest.MonkeyPatch.context() as m,
    ):
        m.delenv("REQUESTS_CA_BUNDLE", raising=False)
        with pytest.raises(errors.UnavailableError, match="AWS_CA_BUNDLE"):
            tq.load("s3://bucket/w.safetensors")
        m.setenv("AWS_CA_BUNDLE", str(tmp_path / "public.crt"))
        connect(S3FileSystem()._client().settings).create_bucket(Bucket="bucket")
        tq.save("s3://bucket/w.safetensors", {"w": weights})
        assert np.array_equal(tq.load("s3://bucket/w.safetensors")["w"], weights)
    parts = [request.headers for request in sent if request.method == "PUT"]
    assert len(parts) == 3
    assert all("x-amz-checksum-crc32c" in part and "x-amz-trailer" not in part for part in parts)
