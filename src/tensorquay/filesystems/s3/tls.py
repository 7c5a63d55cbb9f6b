"""Two costs of TLS that the libraries below have no setting for.

Both remedies reach into private attributes, and do nothing where those are not as expected.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from typing import Any


def load_authorities_once(client: Any) -> None:
    """Keeps a botocore client from parsing its whole certificate bundle for each connection.

    The connections share one context, so only the first load has any effect. Each takes tens of
    milliseconds, and a bulk transfer opens dozens of connections.
    """
    with contextlib.suppress(AttributeError, KeyError):
        context = client._endpoint.http_session._manager.connection_pool_kw["ssl_context"]
        load = context.load_verify_locations
        loaded = set()
        turn = threading.Lock()

        def load_once(cafile: str | None = None, capath: Any = None, cadata: Any = None) -> None:
            # A bundle may be renewed during a long run.
            version = cafile, capath, cadata, cafile and os.stat(cafile).st_mtime_ns
            with turn:
                if version not in loaded:
                    load(cafile, capath, cadata)
                    loaded.add(version)

        context.load_verify_locations = load_once


def read_directly(response: Any) -> None:
    """Lets an `http.client.HTTPResponse` take its records straight from OpenSSL.

    A record has 16 KiB, and each would pass through five Python calls that hold the GIL.
    """
    with contextlib.suppress(AttributeError):
        raw = response.fp.raw
        if type(raw._sock).__module__ == "ssl":  # gevent's, say, must do its own waiting
            raw.readinto = functools.partial(raw._sock._sslobj.read, 0)  # 0: as much as fits
