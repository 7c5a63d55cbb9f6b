"""Any tensorquay filesystem as an fsspec one, for pandas, pyarrow, dask and the like."""

from tensorquay.integrations.fsspec.registration import as_fsspec, register

__all__ = ["as_fsspec", "register"]
