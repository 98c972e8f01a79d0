"""Hashes of JSON values, files and source text."""

import hashlib
import json
from pathlib import Path


def hash_json(*parts: object) -> str:
    """Return a 16-digit hash of the JSON values `parts`, stable across platforms and library versions."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_source(source: bytes) -> str:
    """Return a short hash of Python source that does not depend on its line endings."""
    return hash_json(source.replace(b"\r\n", b"\n").hex())
