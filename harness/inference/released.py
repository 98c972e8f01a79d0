"""Find checkpoint files, and download, verify and cache released weights. It imports no torch."""

import os
import shutil
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO
from urllib.request import Request, urlopen
from zipfile import BadZipFile, ZipFile

from platformdirs import user_cache_path

from harness.config.released import ReleasedFile, ReleasedWeights
from harness.errors import HarnessError, describe_non_file
from harness.inference.registry import DetectorFile, DetectorSpec
from harness.utils.filesystem import get_cached_digests, remove_partial_files, write_atomically
from harness.utils.hashing import hash_file
from harness.utils.locks import create_file_lock
from harness.utils.logging import logger, show_progress

CHECKPOINT_SUFFIXES = (".safetensors", ".pth", ".pt", ".th", ".ckpt", ".bin", ".pkl", ".pth.tar", ".pt.tar")
_CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 60


class _DownloadError(Exception):
    """A request failed, or its response is not the expected file."""


def get_weights_directory() -> Path:
    """Return $HARNESS_WEIGHTS, else a subdirectory of the user's cache directory."""
    default = user_cache_path("forgery-harness", appauthor=False) / "weights"
    return Path(os.environ.get("HARNESS_WEIGHTS") or default).expanduser().absolute()


def fetch_released_weights(file: DetectorFile) -> Path:
    """Return the detector's verified weights file, or the directory of its files if it has several.

    Only missing files are downloaded, so a filled cache needs neither a network nor write access.
    """
    released = file.released
    if released is None:
        raise HarnessError(f"{file.name} has no released weights; pass the path of a checkpoint instead")
    directory = get_weights_directory() / file.name
    sources = {directory / name: source for name, source in released.files.items()}
    missing = {path: source for path, source in sources.items() if not path.is_file()}
    if any(source.url is None for source in missing.values()):
        raise _create_download_error(f"{file.name}'s weights have no direct download", released, directory)
    if missing:
        directory.mkdir(parents=True, exist_ok=True)
        with create_file_lock(directory / ".lock"):
            remove_partial_files(directory, locked=True)
            for path, source in missing.items():
                if path.is_file():  # another process downloaded it while this one waited for the lock
                    continue
                logger.info(f"Downloading {path.name} for {file.name} (licence: {released.licence})")
                try:
                    _download_file(source, path)
                except _DownloadError as error:
                    cause = f"cannot download {source.url}: {error}"
                    raise _create_download_error(cause, released, directory) from error
    for path, source in sources.items():
        if mismatch := _describe_mismatch(path, source, _get_digest(path)):
            raise HarnessError(f"{path} {mismatch}; delete it, or replace it from {released.page}")
    return directory if len(sources) > 1 else next(iter(sources))


def locate_checkpoint(spec: DetectorSpec) -> Path:
    """Return the path of the row's checkpoint. Released weights are downloaded if they are not cached."""
    assert spec.checkpoint
    return fetch_released_weights(spec.file) if spec.released else Path(spec.checkpoint).expanduser()


def list_checkpoint_files(path: Path) -> list[Path]:
    """Return the files that `load_checkpoint` reads for `path`."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise HarnessError(f"{path} {describe_non_file(path)}")
    if (path / "job.json").is_file() or (path / "resume.pt").is_file():
        if not (path / "weights.safetensors").is_file():
            raise HarnessError(f"{path} has no weights.safetensors; finish the job with 'harness run'")
        return [path / "weights.safetensors"]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.name.lower().endswith(CHECKPOINT_SUFFIXES) and file.is_file()
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise HarnessError(f"{path} has no checkpoint file ({', '.join(CHECKPOINT_SUFFIXES)}); name the file")
    return files


def describe_failed_download(path: Path) -> str | None:
    """Return a predicate that describes `path` if it is what a failed download leaves, else None."""
    with path.open("rb") as file:
        header = file.read(256)
    if not header:
        return "is empty"
    if header.startswith(b"version https://git-lfs."):
        return "is a Git LFS pointer, not the weights that 'git lfs pull' fetches"
    if header.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "is an HTML page, such as a sign-in or confirmation page, not weights"
    return None


def _describe_mismatch(path: Path, source: ReleasedFile, digest: str) -> str | None:
    if description := describe_failed_download(path):
        return description
    if source.sha256 not in (None, digest):
        return f"has the SHA-256 digest {digest}, but {source.sha256} is expected"
    return None


def _get_digest(path: Path) -> str:
    try:
        return get_cached_digests([path], path.parent)[path]
    except OSError:  # a read-only cache
        return hash_file(path)


def _create_download_error(cause: str, released: ReleasedWeights, directory: Path) -> HarnessError:
    lines = [f"{cause}. Get these files from {released.page}:"]
    for name, source in released.files.items():
        if not (directory / name).is_file():
            origin = f" ({'extract it from ' * bool(source.member)}{source.url})" if source.url else ""
            lines.append(f"  save {name}{origin} as {directory / name}")
    return HarnessError("\n".join([*lines, "HARNESS_WEIGHTS selects another cache directory."]))


def _download_file(source: ReleasedFile, path: Path) -> None:
    assert source.url is not None
    with write_atomically(path) as temporary_path:
        with temporary_path.open("wb") as output:
            if source.member is None:
                _copy_response(source.url, output, path.name)
            else:
                with TemporaryFile(dir=path.parent) as archive:
                    _copy_response(source.url, archive, path.name)
                    _extract_member(archive, source.member, output)
        if mismatch := _describe_mismatch(temporary_path, source, hash_file(temporary_path)):
            raise _DownloadError(f"the response {mismatch}")


def _copy_response(url: str, output: IO[bytes], description: str) -> None:
    """Write the body of `url` to `output`. Network errors become `_DownloadError`; disk errors propagate."""
    try:
        response = urlopen(Request(url, headers={"User-Agent": "forgery-harness"}), timeout=_TIMEOUT_SECONDS)
    except (OSError, HTTPException, ValueError) as error:
        raise _DownloadError(error) from error
    expected_bytes = int(response.headers.get("Content-Length", 0))
    with response, show_progress(-(-expected_bytes // _CHUNK_BYTES)) as bar:
        bar.set_description(description)
        while True:
            try:
                chunk = response.read(_CHUNK_BYTES)
            except (OSError, HTTPException) as error:
                raise _DownloadError(f"the response is truncated ({error})") from error
            if not chunk:
                break
            output.write(chunk)
            bar.advance()
    if output.tell() < expected_bytes:
        raise _DownloadError(f"the response is truncated at {output.tell():,} of {expected_bytes:,} bytes")


def _extract_member(archive_file: IO[bytes], member: str, output: IO[bytes]) -> None:
    try:
        with ZipFile(archive_file) as archive:
            names = [name for name in archive.namelist() if PurePosixPath(name).match(member)]
            if len(names) != 1:
                raise _DownloadError(f"the archive has {len(names)} files named {member}; expected 1")
            with archive.open(names[0]) as content:
                shutil.copyfileobj(content, output)
    except BadZipFile as error:
        raise _DownloadError(f"the response is not an intact ZIP archive ({error})") from error
