"""A loopback server that answers only S3's listings, so that 100,000 keys need no uploads."""

import bisect
import contextlib
import multiprocessing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tensorquay.testing.s3 import pointed_at

_PAGE = 1000  # S3's limit
_ITEM = (
    "<Contents><Key>{}</Key><LastModified>2026-01-01T00:00:00.000Z</LastModified>"
    "<ETag>&quot;0&quot;</ETag><Size>0</Size><StorageClass>STANDARD</StorageClass></Contents>"
)


@contextlib.contextmanager
def listing_server(keys):
    """Points s3:// at a process in which every bucket has `keys`, none of which needs escaping.

    It ignores delimiters, so list only directories that hold no others.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.keys = sorted(keys)
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            with pointed_at(f"http://127.0.0.1:{server.server_port}"):
                yield
        finally:
            process.kill()
            process.join()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        query, keys = dict(parse_qsl(urlsplit(self.path).query)), self.server.keys
        prefix = query.get("prefix", "")
        start = int(query.get("continuation-token") or bisect.bisect_left(keys, prefix))
        last = bisect.bisect_left(keys, prefix + "\x7f")
        end = min(start + int(query.get("max-keys", _PAGE)), last)
        more = f"<NextContinuationToken>{end}</NextContinuationToken>" if end < last else ""
        body = (
            f"<ListBucketResult><IsTruncated>{'true' if more else 'false'}</IsTruncated>{more}"
            f"{''.join(map(_ITEM.format, keys[start:end]))}</ListBucketResult>"
        ).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
