"""The schema of `Detector.released`: the weights that a detector's authors published."""

from typing import Annotated, Any

from pydantic import Field

from harness.config.inference import ImageSize, InferenceMode
from harness.config.validation import Settings

FileName = Annotated[str, Field(pattern=r"^\w[^/\\:]*$")]
RELEASED = "released"  # the value of `checkpoint` that selects these weights


class ReleasedFile(Settings):
    url: str | None = None
    """A direct link. None if the host allows no direct download."""
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """None if the file has never been opened, so that it cannot be verified."""
    member: str | None = None
    """If `url` is a ZIP archive, the name of the file inside it. `sha256` is that file's digest."""


class ReleasedWeights(Settings):
    files: Annotated[dict[FileName, ReleasedFile], Field(min_length=1)]
    """The files, by name."""
    page: str
    """The page from which a user can get the files."""
    licence: str
    """The licence of the weights."""
    note: str = ""
    """A remark that the leaderboard shows with the row, such as that the weights are a third party's port."""
    trained_on: list[str] = []
    """The training data, by dataset card where there is one."""
    mode: InferenceMode
    """The authors' inference mode."""
    size: ImageSize | None = None
    """The authors' input size, if the weights depend on one."""
    options: dict[str, Any] = {}
    """The constructor's options that match the weights, where they are not the defaults."""
