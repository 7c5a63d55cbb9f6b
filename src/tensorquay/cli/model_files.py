"""The configuration and tokenizer files that `from_pretrained` wants beside the weights."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorquay import errors
from tensorquay.files.transfer import Transfer
from tensorquay.filesystems import uris
from tensorquay.plugins.registry import get_filesystem

_CONFIG_NAME = "config.json"
_WANTED = re.compile(r"[^.].*\.(json|txt|model|spm|tiktoken|jinja)")
# An index would replace the output's own, and an adapter's configuration makes transformers
# look for the adapter instead.
_UNWANTED = re.compile(r".*\.index\.json|adapter_config\.json")


def find(directory: str) -> list[str]:
    """The URIs of those files in a model's directory."""
    entries = get_filesystem(directory).list_dir(directory)
    names = sorted(entry.name for entry in entries if not entry.stat.is_directory)
    if _CONFIG_NAME not in names:
        raise errors.NotFoundError(f"--config-from {directory}: it has no {_CONFIG_NAME}")
    wanted = (name for name in names if _WANTED.fullmatch(name) and not _UNWANTED.fullmatch(name))
    return [uris.join(directory, name) for name in wanted]


def copy(files: Sequence[str], checkpoint: str, *, overwrite: bool) -> None:
    """Copies `files` into a checkpoint that is a directory, or else beside it."""
    inside = get_filesystem(checkpoint).is_directory(checkpoint)
    directory = checkpoint if inside else uris.parent(checkpoint)
    transfer = Transfer(overwrite=overwrite)
    for file in files:
        transfer.add(file, uris.join(directory, uris.basename(file)))
    for error in transfer.run():
        if overwrite or not isinstance(error, errors.AlreadyExistsError):
            raise error
