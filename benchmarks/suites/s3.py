"""GPT-2 to and from MinIO, over a link that adds 30 ms a request and gives 80 MB/s a connection.

The peers' settings are the fastest of a sweep over their concurrency and part sizes.
"""

import http.client
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import numpy as np

import tensorquay as tq
from benchmarks.measuring import Comparison, peak_growth, race
from benchmarks.models import gpt2
from harness.proxy import shaped_s3

MIB = 1 << 20


def run(scratch):
    weights = gpt2()
    megabytes = sum(array.nbytes for array in weights.values()) / 1e6
    with shaped_s3() as link:
        uri = f"{link.uri}/model.safetensors"
        tq.save(uri, weights)
        yield from loading(uri, weights, scratch)
        yield from saving(f"{link.uri}/saved", weights)
        yield from slicing(uri, weights, link)
        for job, prepare, target in (("load", _loader, 1.05), ("save, extra", _saver, 0.05)):
            peak = peak_growth(prepare, uri) / 1e6
            yield Comparison(
                f"S3 peak memory: {job}", peak, "tensor bytes", megabytes, "MB", at_most=target
            )


def loading(uri, weights, scratch):
    peers = {
        "Run:ai streamer": runai_loader(uri),
        "boto3 + safetensors": boto3_loader(uri, scratch),
        "boto3 with CRT + safetensors": crt_loader(uri, scratch),
    }
    loaders = {"ours": partial(tq.load, uri), **peers}
    for name, load in loaders.items():
        _check(name, load(), weights)
    times = race({**loaders, "bare": bare_loader(uri)})
    fastest = min(peers, key=times.get)
    for peer in peers:
        target = 1.5 if peer == fastest else None
        yield Comparison("S3 load", times["ours"], peer, times[peer], at_least=target)
    yield Comparison("S3 load", times["ours"], "the link and MinIO: bare GETs", times["bare"])


def saving(uri, weights):
    ours = f"{uri}/ours.safetensors"
    times = race(
        {
            "ours": partial(tq.save, ours, weights),
            "peer": connector_saver(f"{uri}/peer.pt", weights),
            "bare": bare_saver(f"{uri}/bare", weights),
        }
    )
    _check("tensorquay", tq.load(ours), weights)
    yield Comparison("S3 save", times["ours"], "s3torchconnector", times["peer"], at_least=1.2)
    yield Comparison("S3 save", times["ours"], "the link and MinIO: bare PUTs", times["bare"])


def slicing(uri, weights, link):
    before = link.traffic()
    with tq.open_tensors(uri) as tensors:
        rows = np.asarray(tensors["wte.weight"][30_000:30_010])
    cost = link.traffic() - before
    _check("a slice", {"rows": rows}, {"rows": weights["wte.weight"][30_000:30_010]})
    job = "S3: ten rows of the embedding"
    yield Comparison(job, cost.requests, "the allowance", 5, "requests", at_most=1)
    yield Comparison(job, cost.downloaded / 1e6, "the allowance", 5, "MB", at_most=1)


def runai_loader(uri, concurrency=4, part_size=32 * MIB):
    from runai_model_streamer import SafetensorsStreamer

    def load():
        os.environ.update(
            RUNAI_STREAMER_CONCURRENCY=str(concurrency),
            RUNAI_STREAMER_CHUNK_BYTESIZE=str(part_size),
            RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
        )
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(uri)
            return dict(streamer.get_tensors())

    return load


def boto3_loader(uri, scratch, concurrency=64, part_size=16 * MIB):
    from boto3.s3.transfer import TransferConfig

    client = _boto3_client()
    config = TransferConfig(
        max_concurrency=concurrency,
        multipart_chunksize=part_size,
        io_chunksize=MIB,
        preferred_transfer_client="classic",
    )
    return partial(_download_and_map, partial(client.download_file, Config=config), uri, scratch)


def crt_loader(uri, scratch, gigabits=10, part_size=8 * MIB):
    import botocore.session
    from s3transfer import crt

    session = botocore.session.Session()
    credentials = crt.BotocoreCRTCredentialsWrapper(session.get_credentials())
    client = crt.create_s3_crt_client(
        "us-east-1",
        credentials.to_crt_credentials_provider(),
        target_throughput=gigabits * 1e9 / 8,
        part_size=part_size,
        use_ssl=False,
    )
    endpoint = {"region_name": "us-east-1", "endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    manager = crt.CRTTransferManager(client, crt.BotocoreCRTRequestSerializer(session, endpoint))
    return partial(_download_and_map, lambda *at: manager.download(*at).result(), uri, scratch)


def _download_and_map(download, uri, scratch):
    """The torch loader only maps the file, which is safetensors' fastest way to tensors."""
    from safetensors.torch import load_file

    path = scratch / "download.safetensors"
    download(*_bucket_and_key(uri), str(path))
    tensors = load_file(path)
    path.unlink()
    return tensors


def connector_saver(uri, weights, gigabits=5, part_size=8 * MIB):
    import torch
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    state = {name: torch.from_numpy(array) for name, array in weights.items()}
    config = S3ClientConfig(
        throughput_target_gbps=gigabits, part_size=part_size, force_path_style=True
    )
    checkpoint = S3Checkpoint("us-east-1", os.environ["AWS_ENDPOINT_URL"], config)

    def save():
        with checkpoint.writer(uri) as writer:
            torch.save(state, writer)

    return save


def bare_loader(uri, concurrency=36, part_size=16 * MIB):
    """The same bytes with no parsing, checks or retries, from a URL that is signed in advance."""
    client = _boto3_client()
    target = dict(zip(("Bucket", "Key"), _bucket_and_key(uri), strict=True))
    size = client.head_object(**target)["ContentLength"]
    url = client.generate_presigned_url("get_object", target)

    def load():
        data = memoryview(np.empty(size, np.uint8))

        def fetch(start):
            part = data[start : start + part_size]
            _bare_request(
                "GET", url, {"Range": f"bytes={start}-{start + len(part) - 1}"}, into=part
            )

        with ThreadPoolExecutor(concurrency) as pool:
            list(pool.map(fetch, range(0, size, part_size)))
        return data

    return load


def bare_saver(uri, weights, concurrency=16, part_size=8 * MIB):
    """As many bytes from one buffer, with no checksums or retries."""
    client = _boto3_client()
    target = dict(zip(("Bucket", "Key"), _bucket_and_key(uri), strict=True))
    data = memoryview(np.concatenate([a.reshape(-1).view(np.uint8) for a in weights.values()]))

    def save():
        upload = {**target, "UploadId": client.create_multipart_upload(**target)["UploadId"]}

        def send(start):
            number = {"PartNumber": start // part_size + 1}
            url = client.generate_presigned_url("upload_part", {**upload, **number})
            reply = _bare_request("PUT", url, {}, body=data[start : start + part_size])
            return {**number, "ETag": reply.headers["ETag"]}

        with ThreadPoolExecutor(concurrency) as pool:
            parts = list(pool.map(send, range(0, len(data), part_size)))
        client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})

    return save


def _bare_request(method, url, headers, body=None, into=b""):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    try:
        connection.request(method, f"{parts.path}?{parts.query}", body, headers)
        reply = connection.getresponse()
        if reply.status not in (200, 206) or (into and reply.readinto(into) != len(into)):
            raise RuntimeError(f"a bare {method} failed, with status {reply.status}")
        return reply
    finally:
        connection.close()


def _boto3_client():
    import boto3
    from botocore.config import Config

    config = Config(
        signature_version="s3v4",
        max_pool_connections=64,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config)


def _bucket_and_key(uri):
    return uri.removeprefix("s3://").split("/", 1)


def _check(reader, loaded, weights):
    same = loaded.keys() == weights.keys() and all(
        np.array_equal(np.asarray(loaded[name]), array) for name, array in weights.items()
    )
    if not same:
        raise RuntimeError(f"{reader} did not return what was saved")


def _warm_up(uri):
    """Imports everything and sets up the client, which a process pays for once."""
    tq.save(f"{uri}.small.safetensors", {"w": np.zeros(4)})
    tq.load(f"{uri}.small.safetensors")


def _loader(uri):
    _warm_up(uri)
    return partial(tq.load, uri)


def _saver(uri):
    _warm_up(uri)
    return partial(tq.save, f"{uri}.copy.safetensors", gpt2())
