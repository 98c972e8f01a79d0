"""A job's directory: its weights, confusion counts, thumbnails, threshold and metadata."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from harness.artifacts.job_inputs import DetectorInputs, Digests
from harness.artifacts.usage_locks import acquire_usage_lock
from harness.config.evaluation import EvaluationConfig
from harness.config.inference import Inference
from harness.data.subset import Subset
from harness.errors import HarnessError
from harness.inference.counting import ScoredMap, get_cache_key_suffix
from harness.metrics.confusion import Counts, Map
from harness.metrics.scores import select_validation_threshold
from harness.utils.filesystem import (
    CorruptFileError,
    find_corrupt_files,
    get_cached_digests,
    is_intact_archive,
    read_checksummed_json,
    remove_partial_files,
    sync_to_disk,
    write_atomically,
    write_checksummed_json,
    write_text,
)
from harness.utils.hashing import hash_file, hash_json
from harness.utils.logging import logger

THUMBNAIL_SIZE = 128
THUMBNAIL_LEVELS = (
    200  # rounded up to these, a probability stays on its side of every threshold in hundredths
)
_EDGES = (np.arange(THUMBNAIL_LEVELS) / THUMBNAIL_LEVELS).astype(np.float32)

RESULTS_VERSION = 1  # increment when a change to the harness alters trained weights
SCORING_VERSION = 1  # increment when a change alters the counts for the same weights
JOB_FORMAT = 3  # 2 has no dependencies, and another layout under detector/
_COUNTED_WEIGHTS_FILE = ".counted.json"  # the digest of the weights that the counts came from
_PARENT_DIGEST_FILE = "parent.sha256"


@dataclass(frozen=True)
class JobDirectory:
    """`key` is the suffix of the directory's name. `identity_key` is the hash from `job_key`.

    Rows that differ only in `inference` share a directory, and have separate counts in it.
    """

    path: Path
    key: str
    settings: dict[str, Any]
    identity_key: str = ""
    inputs: DetectorInputs = field(default_factory=DetectorInputs, repr=False)
    inference: Inference | None = None

    @property
    def weights_path(self) -> Path:
        return self.path / "weights.safetensors"

    @property
    def threshold_file(self) -> Path:
        return self.path / "threshold.json"

    @property
    def unpublished_marker(self) -> Path:
        """A marker file that exists from the start of training until the job is published."""
        return self.path / ".unpublished"

    @property
    def log_path(self) -> Path:
        return self.path / "log.txt"

    @property
    def is_finished(self) -> bool:
        return (self.path / "job.json").exists() and self.weights_path.exists()

    @property
    def cache_directory(self) -> Path:
        return self.path.parents[1] / "cache"

    @property
    def identity_file(self) -> Path:
        return self.path / "identity.json"

    def read_identity(self) -> dict[str, Any]:
        """Return the identity `key`, and the `dependencies` that it does not cover; neither if corrupt."""
        return (
            (read_checksummed_json(self.identity_file) or {})
            if self.identity_file.exists()
            else {"dependencies": {}}
        )

    def record_dependencies(self, digests: Digests) -> None:
        """Store the identity key and add `digests`. A file keeps the digest that it was first used with."""
        stored = self.read_identity()
        identity = {"key": self.identity_key, "dependencies": digests | stored.get("dependencies", {})}
        if identity != {"key": self.key} | stored:
            write_checksummed_json(self.identity_file, identity, indent=2)

    def mark_finished(self, training: dict[str, Any], detector: dict[str, Any]) -> None:
        """Write `job.json`. `training` is copied to the record; `detector` describes the snapshot."""
        stored = {"format": JOB_FORMAT, "key": self.key, "settings": self.settings}
        stored |= {"training": training, "detector": detector, "weights": hash_file(self.weights_path)}
        for path in (self.path.parent, *self.path.glob("detector/**/*")):
            sync_to_disk(path)
        write_checksummed_json(self.path / "job.json", stored, indent=2)
        self.remove_temporary_files()

    def reset(self) -> None:
        """Delete `job.json`, confusion counts and thumbnails before training."""
        self.delete_counts()
        for name in ("job.json", _COUNTED_WEIGHTS_FILE):
            (self.path / name).unlink(missing_ok=True)
        self.unpublished_marker.touch()
        self.record_dependencies({})

    def remove_temporary_files(self) -> None:
        """Remove the partial files and checkpoints of a killed run. The caller holds the job's lock."""
        remove_partial_files(self.path, locked=True)
        if self.is_finished:
            for path in self.path.glob("resume*.pt"):
                path.unlink()
            self._invalidate_stale_counts()

    def _invalidate_stale_counts(self) -> None:
        """Delete counts that were computed from other weights, as after a restore from a backup."""
        digest = (read_checksummed_json(self.path / "job.json") or {}).get("weights")
        if digest != (counted_digest := read_checksummed_json(self.path / _COUNTED_WEIGHTS_FILE)):
            if counted_digest:
                self.delete_counts()
                self.threshold_file.unlink(missing_ok=True)
            write_checksummed_json(self.path / _COUNTED_WEIGHTS_FILE, digest)

    def list_corrupt_files(self) -> list[Path]:
        """Return the corrupt files of a finished job. Large files are reread only if they have changed."""
        if not self.is_finished:
            return []
        if not (stored := read_checksummed_json(self.path / "job.json")):
            return [self.path / "job.json"]
        cache_directory = self.cache_directory / "jobs" / self.key
        digest = get_cached_digests([self.weights_path], cache_directory)[self.weights_path]
        if digest and digest != stored.get("weights"):
            return [self.weights_path]
        corrupt_paths = [path for path in self.path.glob("counts/[!.]*.npz") if not is_intact_archive(path)]
        if self.threshold_file.exists() and not read_checksummed_json(self.threshold_file):
            corrupt_paths.append(self.threshold_file)
        thumbnails = self.path.glob("thumbnails/[!.]*.npz")
        return corrupt_paths + find_corrupt_files(
            thumbnails, cache_directory / "checked.json", is_intact_archive
        )

    def verify_weights(self) -> Path:
        """Verify the digest of the weights and return their path. A failing disk changes no timestamp."""
        metadata_path = self.path / "job.json"
        if not metadata_path.exists():  # training has just written them
            return self.weights_path
        if not (stored := read_checksummed_json(metadata_path)):
            raise CorruptFileError(metadata_path)
        if stored.get("weights") != hash_file(self.weights_path):
            with suppress(OSError):
                self.weights_path.touch()  # so that `list_corrupt_files` reads them again
            raise CorruptFileError(self.weights_path)
        return self.weights_path

    def read_training_summary(self) -> dict[str, Any]:
        return dict(json.loads((self.path / "job.json").read_bytes())["training"])

    def get_counts_path(self, subset: Subset, evaluation_config: EvaluationConfig) -> Path:
        return self.path / "counts" / f"{compute_counts_key(subset, evaluation_config, self.inference)}.npz"

    def get_thumbnails_path(self, subset: Subset) -> Path:
        suffix = _get_inference_suffix(subset, self.inference)
        key = hash_json(SCORING_VERSION, subset.content_hash, subset.image_size, *suffix)
        return self.path / "thumbnails" / f"{key}.npz"

    def delete_counts(self) -> None:
        for path in [*self.path.glob("counts/*.npz"), *self.path.glob("thumbnails/*.npz")]:
            path.unlink()

    def save_threshold(self, val_counts: Counts | None) -> None:
        """Store what `harness predict` needs: the threshold, and the inference mode that it is valid for."""
        stored: dict[str, Any] = {"threshold": select_validation_threshold(val_counts)}
        if val_counts is None:
            stored["rule"] = "fixed"
        if self.inference and self.inference != Inference(self.inference.size):
            stored["inference"] = self.inference.to_dict()
        if stored != read_checksummed_json(self.threshold_file):
            write_checksummed_json(self.threshold_file, stored, indent=2)

    def update_threshold(self, val_subset: Subset, evaluation_config: EvaluationConfig) -> None:
        """Store the threshold that the leaderboard uses, which depends on the sweep and the resolution."""
        if not val_subset:
            self.save_threshold(None)
        elif (counts := self.get_counts_path(val_subset, evaluation_config)).exists():
            self.save_threshold(Counts.load(counts))

    def read_threshold(self) -> tuple[float, bool, Inference]:
        """Return the threshold, whether validation data selected it, and its inference settings."""
        if not (stored := read_checksummed_json(self.threshold_file)):
            raise HarnessError(str(CorruptFileError(self.threshold_file)))
        inference = Inference(**stored.get("inference", {"size": self.settings["size"]}))
        return float(stored["threshold"]), "rule" not in stored, inference


def compute_counts_key(
    subset: Subset, evaluation_config: EvaluationConfig, inference: Inference | None = None
) -> str:
    """Hash what determines the counts of `subset`. Metrics, averages and threshold rules do not."""
    config = inference.adapt_evaluation(evaluation_config) if inference else evaluation_config
    thresholds = config.sweep.list_thresholds()
    key = hash_json(SCORING_VERSION, subset.content_hash, subset.image_size, thresholds, config.resolution)
    suffix = [*get_cache_key_suffix(subset, config), *_get_inference_suffix(subset, inference)]
    return hash_json(key, *suffix) if suffix else key


def _get_inference_suffix(subset: Subset, inference: Inference | None) -> list[dict[str, Any]]:
    return [inference.to_dict()] if inference and inference != Inference(subset.image_size) else []


def reserve_job_directories(job_directories: Iterable[JobDirectory]) -> None:
    """Protect `job_directories` from `harness clean`, and reject any that a later release wrote."""
    paths = [job_directory.path for job_directory in job_directories]
    acquire_usage_lock(*paths)
    for path in paths:
        check_job_format(path)


def read_newer_format(path: Path) -> int | None:
    """Return the format of the job directory `path` if it is above `JOB_FORMAT`."""
    try:
        job_format: int = json.loads((path / "job.json").read_bytes())["format"]
        return job_format if job_format > JOB_FORMAT else None
    except (OSError, ValueError, LookupError, TypeError):  # unfinished or corrupt; reported elsewhere
        return None


def check_job_format(path: Path) -> None:
    if job_format := read_newer_format(path):
        raise HarnessError(
            f"{path} has job format {job_format}, expected at most {JOB_FORMAT}; upgrade forgery-harness"
        )


def invalidate_if_parent_changed(job_directory: JobDirectory, parent: JobDirectory, runs: Path) -> None:
    """Move a job to `runs/replaced` if its parent's weights have changed. The caller holds the job's lock.

    A key covers the parent's settings, and the same settings can give other weights, as they do on CUDA.
    """
    digest = get_cached_digests([parent.weights_path], runs / "cache")[parent.weights_path]
    if not digest:
        raise HarnessError(
            f"cannot read {parent.weights_path}, from which this job starts; rerun the command"
        )
    digest_path = job_directory.path / _PARENT_DIGEST_FILE
    stored_digest = digest_path.read_bytes().strip() if digest_path.exists() else b""
    if len(stored_digest) == len(digest):  # a truncated file is ignored
        if stored_digest == digest.encode():
            return
        acquire_usage_lock(runs / "replaced")
        (runs / "replaced").mkdir(exist_ok=True)
        backup = shutil.move(job_directory.path, mkdtemp(prefix="job-", dir=runs / "replaced"))
        job_directory.path.mkdir()
        logger.info(f"its parent's weights have changed, so it is retrained; the old job is in {backup}")
    write_text(digest_path, digest + "\n")


def stream_thumbnails(subset: Subset, maps: Iterable[ScoredMap], path: Path) -> Iterator[ScoredMap]:
    """Yield `maps` unchanged. Once they are exhausted, `path` holds the thumbnails of the forgeries."""
    with (
        write_atomically(path) as temporary_path,
        ZipFile(temporary_path, "w", ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for index, (sample, output) in enumerate(zip(subset, maps, strict=True)):
            yield output
            if sample.metadata.forged:
                with archive.open(f"{index}.npy", "w") as file:
                    np.lib.format.write_array(file, _create_thumbnail(output.probabilities))


def read_thumbnails(path: Path, indices: Iterable[int]) -> dict[int, NDArray[np.uint8]]:
    """Return the thumbnails at `indices` of the test set, as probabilities times `THUMBNAIL_LEVELS`."""
    with np.load(path) as archive:
        return {index: archive[str(index)] for index in indices}


def _create_thumbnail(probabilities: Map) -> NDArray[np.uint8]:
    if max(probabilities.shape) > THUMBNAIL_SIZE:
        probabilities = np.asarray(
            Image.fromarray(probabilities).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)
        )
    return _EDGES.searchsorted(probabilities, "left").astype(np.uint8)
