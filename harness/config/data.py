"""The `data` section of a protocol."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from harness.config.validation import (
    Distinct,
    OneOrMore,
    PathText,
    Pattern,
    Settings,
    normalize_path,
    optional_field,
)
from harness.utils.limits import MAX_FILES, MAX_GENERATED_IMAGES, MAX_PIXEL_VALUE, MAX_SEED

Forgery = Literal["splicing", "copy-move", "inpainting"]
Inpainter = Literal["telea", "navier-stokes", "exemplar", "lama", "mi-gan"]
Shape = Literal["circle", "rectangle", "irregular"]
MarkedRegion = Literal["both", "target"]

NonEmptyText = Annotated[str, Field(min_length=1)]
NonEmptyPath = Annotated[NonEmptyText, AfterValidator(normalize_path)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
MaxValue = Annotated[int, Field(ge=1, le=MAX_PIXEL_VALUE)]
Percent = Annotated[float, Field(gt=0, le=50)]

_KEYS_BY_KIND: dict[Forgery, set[str]] = {
    "inpainting": {"inpainter", "weights", "filled", "filled_by", "shapes", "areas"},
    "copy-move": {"mark", "rotation", "scale"},
    "splicing": {"rotation", "scale"},
}
MaskColour = Literal["white", "black", "red", "green", "blue", "not-blue", "not-black"]
Orientation = Literal["exif", "stored"]
SplitBy = Literal["group", "image"]
SPLIT_NAMES = ("train", "val", "test")
LAZY_THRESHOLD = 100_000  # the image count above which `lazy` is the default
_SOURCE_KEYS = ("card", "images", "folder", "pairs", "generate")


class GeneratorConfig(Settings):
    """The `generate` key of a data entry: synthetic forgeries."""

    count: Annotated[int, Field(gt=0, le=MAX_GENERATED_IMAGES)]
    """The number of forgeries."""
    photos: NonEmptyPath | None = None
    """Source images: a directory, or a dataset card's authentic images. Default: 16 bundled images."""
    # Omitted from dumps while unset, since they are hashed into the names of generated files.
    max_value: MaxValue | None = Field(default=None, exclude_if=lambda value: value is None)
    """The value of white in `photos` with more than 8 bits per channel."""
    kinds: Annotated[OneOrMore[Forgery], Field(min_length=1), Distinct] = [
        "splicing",
        "copy-move",
        "inpainting",
    ]
    """The manipulations, generated in equal shares."""
    seed: Seed = 0
    """The seed that selects source images and regions."""
    simple: bool = False
    """Generate the demo's simple forgeries, which accept only `count`, `kinds` and `seed`."""
    inpainter: Inpainter = "telea"
    """The inpainting method."""
    weights: NonEmptyPath | None = None
    """A local ONNX file for `lama` or `mi-gan`. Default: download it from the Hugging Face Hub."""
    filled: NonEmptyPath | None = None
    """A directory of images inpainted by an external tool, used instead of `inpainter`."""
    filled_by: NonEmptyText = "outside"
    """The name of the external tool that produced `filled`."""
    shapes: Annotated[OneOrMore[Shape], Field(min_length=1), Distinct] = ["circle", "rectangle", "irregular"]
    """The shapes of inpainted regions."""
    areas: Annotated[OneOrMore[Percent], Field(min_length=1), Distinct] = [1.0, 5.0, 10.0]
    """The areas of inpainted regions, in percent of the image, up to 50."""
    mark: MarkedRegion = "both"
    """Whether a copy-move mask marks `both` source and target, or only the `target`."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 30.0
    """The maximum rotation of a pasted region, in degrees in either direction."""
    scale: Annotated[float, Field(ge=1, le=2)] = 1.25
    """The maximum factor by which a pasted region is enlarged or shrunk, from 1 to 2."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        changed_keys = set(self.model_dump(exclude_defaults=True)) - {"count", "kinds", "seed", "simple"}
        if self.simple and changed_keys:
            raise ValueError(f"'{min(changed_keys)}' cannot be combined with 'simple'; remove one of them")
        if unused_keys := changed_keys.difference(
            {"photos", "max_value"}, *(_KEYS_BY_KIND[kind] for kind in self.kinds)
        ):
            kinds = " and ".join(kind for kind, keys in _KEYS_BY_KIND.items() if min(unused_keys) in keys)
            raise ValueError(f"'{min(unused_keys)}' is a setting of {kinds}, which 'kinds' omits; remove it")
        if self.max_value and not self.photos:
            raise ValueError("'max_value' describes the files of 'photos'; add 'photos', or remove it")
        if self.filled and "inpainter" in changed_keys:
            raise ValueError("keep only one of 'inpainter' and 'filled'")
        if "filled_by" in changed_keys and not self.filled:
            raise ValueError("'filled_by' names the tool behind 'filled'; add that directory")
        if self.weights and self.inpainter not in ("lama", "mi-gan"):
            raise ValueError("'weights' goes only with the inpainters lama and mi-gan")
        return self

    @property
    def inpainter_name(self) -> str:
        """The name of the inpainter or external tool."""
        return self.filled_by if self.filled else self.inpainter

    def format_summary(self) -> str:
        kinds = [
            f"{kind} ({self.inpainter_name})" if kind == "inpainting" and not self.simple else kind
            for kind in self.kinds
        ]
        origin = f" from {self.photos}" if self.photos else ""
        return f"{self.count} generated{origin}: {', '.join(kinds)}"


def _validate_split_size(size: float | str) -> float | str:
    if isinstance(size, str):
        if not PurePath(size).suffix[1:].isalpha():
            raise ValueError(f"should be a count, a fraction such as 0.2, or a file of names, not {size!r}")
        return normalize_path(size)
    if size > MAX_FILES:
        raise ValueError(f"is past the limit of {MAX_FILES:,} images")
    if size < 0 or (isinstance(size, float) and size > 1):
        raise ValueError(f"should be a whole count or a fraction from 0 to 1, not {size}")
    return size


SplitSize = Annotated[int | float | str, AfterValidator(_validate_split_size)]


class SplitConfig(Settings):
    """The `split` key of a data entry: a manifest, or the sizes of the three splits."""

    manifest: PathText | None = None
    """A split manifest file, which excludes the other keys. `split: FILE` is its short form."""
    train: SplitSize = 0
    """The training split: an image count, a fraction, or a file that lists image names."""
    val: SplitSize = 0
    """The validation split, in the same forms as `train`."""
    test: SplitSize = 0
    """The test split, in the same forms as `train`."""
    by: SplitBy = "group"
    """`group` keeps images that share a source image in one split; `image` assigns each separately."""
    seed: Seed = 0
    """The seed of the split, independent of the training `seeds`."""

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        sizes = (self.train, self.val, self.test)
        if self.manifest and self.model_fields_set != {"manifest"}:
            raise ValueError("a manifest is the whole split; write 'split: FILE' and nothing else")
        if not self.manifest and not any(sizes):
            raise ValueError("give the size of at least one of train, val and test")
        if (total := sum(size for size in sizes if isinstance(size, float))) > 1 + 1e-9:
            raise ValueError(f"the fractions add up to {total:g}; make it 1 or less")
        return self

    def can_have_split(self, part: str) -> bool:
        return bool(self.manifest or getattr(self, part))


@dataclass(frozen=True)
class DecodingConfig:
    """The `orientation` and `max_value` of a data entry, which determine how its files are decoded."""

    orientation: Orientation | None = None
    max_value: int | None = None


class DatasetConfig(Settings):
    """An entry of `data`: a dataset card, custom files, or generated forgeries."""

    title: str | None = None
    """The dataset's name on the leaderboard."""
    card: PathText | None = None
    """The name or path of a dataset card. Default: the entry's name."""
    variants: bool = False
    """For cards with post-processed copies: include them, in the split of their original."""
    copy_source: bool = True
    """For cards with separate source masks: `false` marks only the pasted region as forged."""
    images: PathText | None = None
    """A directory of forged images. Requires `masks`."""
    masks: PathText | None = None
    """A directory of masks, named as their images with an optional `_gt` or `_mask` suffix."""
    folder: PathText | None = None
    """A directory that contains `pairs.csv`, or `Tp/` and `Gt/`, or `images/` and `masks/`."""
    pairs: PathText | None = None
    """A JSON, CSV or text file that lists image and mask paths, or IMDLBenCo's balanced or test-set JSON."""
    forged: MaskColour | None = None
    """The colour of forged pixels in custom masks. Default: white, or a single colour on black."""
    orientation: Orientation | None = None
    """Whether an image and its mask align as displayed (`exif`) or in their `stored` pixels."""
    max_value: MaxValue | None = None
    """The value of white in images with more than 8 bits per channel, such as 4095 for 12 bits."""
    source: Pattern | None = None
    """For custom data: a regular expression whose groups capture source images in a file name."""
    generate: GeneratorConfig | None = None
    """Generate the forgeries instead of reading them."""
    authentic: Annotated[
        bool | str, AfterValidator(lambda value: normalize_path(value) if isinstance(value, str) else value)
    ] = False
    """Authentic images: `true` for those of a card, or a directory, which may be an entry's only data."""
    where: dict[str, OneOrMore[str]] = {}
    """Keep only images with these attribute values, such as `{kind: splicing}`."""
    split: Annotated[
        SplitConfig | None,
        BeforeValidator(lambda value: {"manifest": value} if isinstance(value, str) else value),
    ] = None
    """The training, validation and test splits. Default: every image is a test image."""
    lazy: bool | None = optional_field(None)
    """Read training images only when drawn, with no content audit. Default: above 100,000 images."""

    @property
    def decoding(self) -> DecodingConfig:
        return DecodingConfig(self.orientation, self.max_value)

    @property
    def is_custom(self) -> bool:
        has_pairs = any(path is not None for path in (self.images, self.folder, self.pairs))
        return has_pairs or self.is_authentic_directory

    @property
    def is_authentic_directory(self) -> bool:
        """Whether a directory under `authentic` is the entry's only data."""
        return isinstance(self.authentic, str) and all(getattr(self, key) is None for key in _SOURCE_KEYS)

    @property
    def is_card(self) -> bool:
        return not self.is_custom and not self.generate

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if (self.images is None) != (self.masks is None):
            raise ValueError("'images' and 'masks' go together; give both directories")
        if len(source_keys := [f"'{key}'" for key in _SOURCE_KEYS if getattr(self, key) is not None]) > 1:
            raise ValueError(f"keep only one of {' and '.join(source_keys)}")
        if not self.is_custom and (self.forged or self.source or isinstance(self.authentic, str)):
            raise ValueError(
                "'forged', 'source' and a directory for 'authentic' require 'images', 'folder' or 'pairs'"
            )
        if self.generate and self.decoding != DecodingConfig():
            raise ValueError("generated data takes no 'orientation', and takes 'max_value' under 'generate'")
        if not self.is_card and self.authentic is True:
            raise ValueError("'authentic: true' is for dataset cards; for custom data, name a directory")
        if not self.is_card and (self.variants or not self.copy_source):
            raise ValueError("'variants' and 'copy_source' are for dataset cards; remove it")
        if self.lazy and (self.generate or not (self.split and self.split.can_have_split("train"))):
            raise ValueError("'lazy' is for files that have a 'train' split; add 'split.train', or remove it")
        return self
