"""The little that is kept on this machine: each cluster's private key and pinned host keys."""

import os
import re
import shutil
from pathlib import Path

import platformdirs

from efalaunch.errors import UsageError
from efalaunch.util.paths import expand_path

#: A later layout gets another folder, and leaves this one readable.
_LAYOUT = "clusters-v1"
_REMEDY = "Set EFALAUNCH_STATE_DIR to a folder that you can write."


def state_dir() -> Path:
    """The folder of all local state. It may not exist yet."""
    chosen = os.environ.get("EFALAUNCH_STATE_DIR")
    return expand_path(chosen) if chosen else platformdirs.user_state_path("efalaunch")


def is_cluster_id(text: str) -> bool:
    """Ids are read from tags, which anyone in the account may write, and become paths."""
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", text) is not None


def _path_of(cluster_id: str) -> Path:
    if not is_cluster_id(cluster_id):
        raise UsageError(f"{cluster_id[:70]!r} is not a cluster id.", "Was its tag edited?")
    return state_dir() / _LAYOUT / cluster_id


def cluster_dir(cluster_id: str) -> Path:
    """The cluster's own folder, made if need be, which only this user can read."""
    folder = _path_of(cluster_id)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make the folder {folder}: {error.strerror}.", _REMEDY) from None
    return folder


def private_key_path(cluster_id: str) -> Path:
    """Where the cluster's key is, on the machine that launched it."""
    return _path_of(cluster_id) / "id_ed25519"


def store_private_key(cluster_id: str, key: bytes) -> None:
    """Write the key so that it is never readable by others, even briefly."""
    cluster_dir(cluster_id)
    path = private_key_path(cluster_id)
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(key)
    except OSError as error:
        raise UsageError(f"Cannot write the key {path}: {error.strerror}.", _REMEDY) from None


def forget(cluster_id: str) -> None:
    """Remove whatever is kept for a cluster that is gone."""
    if is_cluster_id(cluster_id):
        shutil.rmtree(_path_of(cluster_id), ignore_errors=True)
