"""How a bundle's files are named and recognised. Opening any checkpoint imports this."""

from __future__ import annotations

import codecs
import os
import re

INDEX_SUFFIX = ".index"
STATE_NAME = "checkpoint"
"""The text file in which TensorFlow notes a directory's latest checkpoint."""
SAVED_MODEL_INDEX = "variables/variables.index"
TABLE_MARK = (0xDB4775248B80FB57).to_bytes(8, "little")
"""What an index ends with."""

_DATA_FILE = re.compile(r"(.+)\.data-\d{5}-of-\d{5}", re.DOTALL)
_LATEST = re.compile(rb"""^\s*model_checkpoint_path *: *(["'])(.+)\1\s*?$""", re.MULTILINE)
_ESCAPE = re.compile(rb"""\\(?:[0-3][0-7]{2}|x[0-9a-fA-F]{2}|[\\"'nrt])""")


def data_file(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{count:05d}"


def prefix_of_data_file(uri: str) -> str | None:
    match = _DATA_FILE.fullmatch(uri)
    return match[1] if match else None


def latest_prefix(state: bytes) -> str | None:
    """The path that a ``checkpoint`` file gives, or None if this is not such a file."""
    if not (match := _LATEST.search(state)):
        return None
    return os.fsdecode(_ESCAPE.sub(lambda escape: codecs.escape_decode(escape[0])[0], match[2]))
