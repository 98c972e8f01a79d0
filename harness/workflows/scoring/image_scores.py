"""Read another tool's image-level scores, from its .npz maps or from a CSV file."""

import csv
import re
from collections.abc import Callable
from functools import partial
from math import isnan
from pathlib import Path

from harness.data.mask_io import read_array
from harness.data.sources.custom import MASK_SUFFIX
from harness.data.sources.matching import list_path_suffixes, normalize_filename
from harness.errors import HarnessError
from harness.workflows.scoring.map_io import InvalidMapError, RawArray, require_key

_EXTENSIONS = re.compile(r"(\.(bmp|jpe?g|np[yz]|pgm|png|tiff?|webp))+$")


class ImageScoreReader:
    """Reads the array `key` of each map, or else the map's row in the CSV file `table_path`."""

    def __init__(self, key: str | None, table_path: Path | None, *, logits: bool) -> None:
        self._key, self._table_path, self.logits = key, table_path, logits
        self._table = _read_table(table_path) if table_path else {}
        self._map_by_name: dict[str, Path] = {}

    def read_score(self, source: Path | Callable[[], RawArray], image_path: Path | None) -> float:
        """Return the score of the map `source` in [0, 1]. `image_path` is its image's file, or its mask's."""
        from scipy.special import expit

        if not isinstance(source, Path):
            raise InvalidMapError("is an array; --image-key and --image-scores need maps that are files")
        score = _read_scalar(source, self._key) if self._key else self._find_row(source, image_path)
        if isnan(score):
            raise InvalidMapError("has the image score NaN")
        if not (self.logits or 0 <= score <= 1):
            raise InvalidMapError(
                f"has the image score {score:g}, outside 0 to 1; for logits, add --image-logits"
            )
        return float(expit(score)) if self.logits else score

    def _find_row(self, map_path: Path, image_path: Path | None) -> float:
        names = [_normalize_name(path.absolute().as_posix()) for path in (map_path, image_path) if path]
        names.append(MASK_SUFFIX.sub("", names[-1]))
        suffixes = (suffix for name in names for suffix in list_path_suffixes(name))
        if (name := next((suffix for suffix in suffixes if suffix in self._table), None)) is None:
            raise InvalidMapError(f"has no row in {self._table_path}; add one with the map's file name")
        if (other_path := self._map_by_name.setdefault(name, map_path)) != map_path:
            raise InvalidMapError(
                f"matches the row '{name}' of {self._table_path}, as does {other_path}; give each map a row, "
                "with its directory in the name"
            )
        return self._table[name]


def _normalize_name(name: str) -> str:
    return _EXTENSIONS.sub("", normalize_filename(name.strip().replace("\\", "/").removeprefix("./")))


def _read_scalar(path: Path, key: str) -> float:
    if path.suffix.lower() != ".npz":
        raise InvalidMapError(f"is not a .npz file, so it has no array '{key}'; use --image-scores instead")
    stored = read_array(path, partial(require_key, key))
    if stored.size != 1 or stored.dtype.kind not in "buif":
        raise InvalidMapError(
            f"holds {stored.dtype} of shape {stored.shape} in '{key}'; --image-key expects one number"
        )
    return float(stored.item())


def _read_table(path: Path) -> dict[str, float]:
    """Return the scores of the rows `name,score` by normalized name. The first row may be a header."""
    try:
        rows = list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))
    except (OSError, UnicodeError, csv.Error) as error:
        raise HarnessError(f"--image-scores: cannot read {path} as a UTF-8 CSV file: {error}") from error
    table: dict[str, float] = {}
    for line_number, row in enumerate(rows, 1):
        try:
            name, text = row
            score = float(text)
        except ValueError:
            if not row or (line_number == 1 and len(row) == 2):
                continue
            raise HarnessError(f"{path}:{line_number}: expected name,score, not '{','.join(row)}'") from None
        if (name := _normalize_name(name)) in table:
            raise HarnessError(
                f"{path}:{line_number}: '{name}' is listed twice; add its directory, or keep one"
            )
        table[name] = score
    return table
