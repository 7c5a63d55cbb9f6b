"""The fsspec instances behind an adapter: one for each host, made afresh in each process."""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
from collections.abc import Iterator
from typing import Any

from tensorquay import errors
from tensorquay.filesystems import uris
from tensorquay.filesystems.fsspec_adapter.failures import reporting
from tensorquay.filesystems.fsspec_adapter.profiles import profile_of

_inherited: list[object] = []  # a forked child must not finalize its parent's connections


class Connections:
    """Finds the fsspec instance for a URI, and the path by which that instance knows it."""

    def __init__(self, backend: Any, options: dict[str, Any]) -> None:
        """`backend` is a protocol, whose instances are made with `options`, or an instance."""
        import fsspec

        self._options = options
        self._given = None
        if isinstance(backend, str):
            self.protocol = backend
            self._class = _class_for(backend)
        elif isinstance(backend, fsspec.AbstractFileSystem) and not options:
            protocols = (
                [backend.protocol] if isinstance(backend.protocol, str) else backend.protocol
            )
            self.protocol = "https" if "https" in protocols else protocols[0]
            self._class, self._given = type(backend), backend
        else:
            raise errors.InvalidTypeError(
                "FsspecFileSystem takes a protocol and its options, or an fsspec filesystem alone, "
                f"not {backend!r}"
            )
        self.profile = profile_of(self.protocol)
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k not in ("_lock", "_instances")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

    def locate(self, uri: str) -> tuple[dict[str, Any], str]:
        """The options that `uri` carries, such as a host, and its path. Nothing is opened."""
        scheme, rest = uris.split(uri)
        # One class serves http and https, and must not be given one for the other.
        ours = self.profile.web and scheme in ("http", "https")
        url = f"{scheme if ours else self.protocol}://{rest}"
        with reporting("parse", uri):
            if self._given is not None:
                return {}, self._given._strip_protocol(url)
            return self._class._get_kwargs_from_urls(url), self._class._strip_protocol(url)

    @contextlib.contextmanager
    def using(self, operation: str, uri: str) -> Iterator[tuple[Any, str]]:
        """The instance and the path, for a block whose failures become our errors."""
        if self._pid != os.getpid():
            self._after_fork()
        carried, path = self.locate(uri)
        with reporting(operation, uri):
            with self._lock:
                backend = self._instance(carried, uri)
            with contextlib.nullcontext() if self.profile.thread_safe else self._lock:
                yield backend, path

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._instances: dict[str, Any] = {}
        self._pid = os.getpid()

    def _after_fork(self) -> None:
        _inherited.append((self._instances, self._given))
        if self._given is not None and self.profile.capabilities.remote:
            self._given = pickle.loads(pickle.dumps(self._given))  # fsspec's way to reconnect
        self._start()

    def _instance(self, carried: dict[str, Any], uri: str) -> Any:
        if self._given is not None:
            return self._given
        key = repr(sorted(carried.items()))
        if key not in self._instances:
            try:
                backend = self._class(**{**carried, **self._options, "skip_instance_cache": True})
            except ImportError as cause:
                raise _missing_package(self.protocol, cause) from cause
            except (FileNotFoundError, TypeError, ValueError) as cause:
                raise errors.FailedPreconditionError(
                    f"cannot open {uri}: fsspec's {self.protocol} backend did not start: "
                    f"{cause!r}; register an FsspecFileSystem with the options that it needs"
                ) from cause
            if backend.async_impl:  # others may need the cache to hand a listing to themselves
                backend.dircache.use_listings_cache = False
            self._instances[key] = backend
        return self._instances[key]


def _class_for(protocol: str) -> Any:
    import fsspec

    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as cause:
        raise _missing_package(protocol, cause) from cause
    except ValueError as cause:
        raise errors.InvalidArgumentError(f"fsspec has no protocol {protocol!r}") from cause


def _missing_package(protocol: str, cause: ImportError) -> errors.Error:
    root = cause.__cause__ if isinstance(cause.__cause__, ImportError) else cause
    hint = f"{cause} ({root})" if root is not cause and cause.msg else str(root)
    return errors.UnimplementedError(f"{protocol}:// needs a package that is not installed: {hint}")
