"""The process's cache of remote file blocks, and of stat results.

    tq.cache.configure(capacity="1GiB")

``TENSORQUAY_CACHE_CAPACITY`` and ``TENSORQUAY_CACHE_BLOCK_SIZE`` give the sizes before that call.
"""

from tensorquay.cache.process import Settings, clear, configure, settings, used_bytes

__all__ = ["Settings", "clear", "configure", "settings", "used_bytes"]
