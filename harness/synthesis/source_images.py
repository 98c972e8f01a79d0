"""The source images of generated forgeries, and their assignment to each forgery."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import nsmallest
from importlib.metadata import distribution
from itertools import count, cycle, islice, product
from pathlib import Path

from harness.config.catalog import DATASETS, get_entry_name
from harness.config.data import Forgery, GeneratorConfig, Shape
from harness.data.image_io import FULL_RANGE, find_range_dependent_images
from harness.data.sample import DataError
from harness.data.sources.cards import find_card_directory, index_card_photos
from harness.data.sources.matching import assign_short_names, list_image_files, normalize_filename
from harness.errors import HarnessError, MissingDataError, format_suggestion
from harness.utils.filesystem import get_cached_digests, make_slug
from harness.utils.hashing import hash_json

# In the order that generated data depends on.
_BUNDLED_FILES = [
    ("scikit-image", "astronaut.png"),
    ("scikit-image", "chelsea.png"),
    ("scikit-image", "coffee.png"),
    ("scikit-image", "hubble_deep_field.jpg"),
    ("scikit-image", "ihc.png"),
    ("scikit-image", "motorcycle_left.png"),
    ("scikit-image", "motorcycle_right.png"),
    ("scikit-image", "retina.jpg"),
    ("scikit-image", "rocket.jpg"),
    ("scikit-learn", "china.jpg"),
    ("scikit-learn", "flower.jpg"),
    *(("scikit-image", f"{name}.png") for name in ("brick", "camera", "coins", "grass", "gravel", "moon")),
]
_PHOTO_DIRECTORIES = {
    "scikit-image": ("_skimage2/data", "skimage/data"),  # since 0.27, and before it
    "scikit-learn": ("sklearn/datasets/images",),
}


@dataclass(frozen=True, slots=True)
class SourceImage:
    """A source image. Only bundled ones have several `files`; `_add_digests` sets missing `sources`."""

    name: str
    files: tuple[Path, ...]
    sources: tuple[str, ...] = ()
    digest: str = ""


@dataclass(frozen=True)
class SourceImageSet:
    photos: list[SourceImage]
    title: str
    credit: str = ""


def list_bundled_photos() -> dict[str, list[Path]]:
    """Return the files of every bundled source. The two motorcycle images are one source."""
    photos: dict[str, list[Path]] = {}
    for package_name, file_name in _BUNDLED_FILES:
        path = _find_bundled_file(package_name, file_name)
        photos.setdefault(path.stem.partition("_")[0], []).append(path)
    return photos


def _find_bundled_file(package_name: str, file_name: str) -> Path:
    package, directories = distribution(package_name), _PHOTO_DIRECTORIES[package_name]
    for directory in directories:
        if (path := Path(str(package.locate_file(f"{directory}/{file_name}")))).is_file():
            return path
    raise HarnessError(
        f"{package_name} {package.version} has no {file_name} in {' or '.join(directories)}; "
        f"install an earlier release of {package_name}, or set 'photos' to a directory of your own"
    )


def find_source_images(photos: str | None, data_root: Path, excluded: Path) -> SourceImageSet:
    """List the source images without reading them, skipping the output directory `excluded`."""
    if photos is None:
        bundled = [
            SourceImage(name, tuple(files), (f"bundled/{name}",))
            for name, files in list_bundled_photos().items()
        ]
        return SourceImageSet(bundled, "the sample photographs of scikit-image and scikit-learn")
    if _is_card(photos):
        dataset_index = index_card_photos(photos, data_root)
        if dataset_index.listing.issues:
            raise DataError(dataset_index.listing.issues)
        sources = {sample.image: sample.sources for sample in dataset_index.listing.samples}
        listed = [SourceImage(name, (path,), sources[path]) for path, name in assign_short_names(sources)]
        image_set = SourceImageSet(listed, f"the photos of {dataset_index.title}", dataset_index.credit)
    elif (directory := resolve_source_directory(photos, data_root)).is_dir():
        listed = [
            SourceImage(name, (path,))
            for path, name in assign_short_names(list_image_files(directory, [excluded]))
        ]
        image_set = SourceImageSet(listed, "a folder of the user's own photos")
    else:
        raise MissingDataError(
            f"'photos: {photos}' is not a directory; put photos there. "
            f"If it is meant as a dataset card, {format_suggestion(photos, DATASETS.list_entries())}"
        )
    if not image_set.photos:
        raise MissingDataError(f"{resolve_source_directory(photos, data_root)} contains no photos; add some")
    return image_set


def resolve_source_directory(photos: str, data_root: Path) -> Path:
    return (
        find_card_directory(get_entry_name(photos), data_root)
        if _is_card(photos)
        else Path(photos).expanduser()
    )


def _is_card(photos: str) -> bool:
    is_name = Path(photos).name == photos and not Path(photos).suffix
    return DATASETS.is_path(photos) or (is_name and get_entry_name(photos) in DATASETS.list_entries())


@dataclass(frozen=True)
class ForgerySpec:
    """The specification of one forgery. `photos` contains its host and, for a splice, its donor."""

    index: int
    kind: Forgery
    photos: tuple[SourceImage, ...]
    hole: tuple[Shape, float] | None = None

    @property
    def name(self) -> str:
        return f"{self.index:06d}-{self.kind}-{make_slug(self.photos[0].name)}"

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source for photo in self.photos for source in photo.sources))

    @property
    def identity(self) -> list[object]:
        return [self.index, self.kind, self.hole, [photo.digest for photo in self.photos]]


def plan_forgeries(settings: GeneratorConfig, photos: list[SourceImage], root: Path) -> list[ForgerySpec]:
    """Assign `photos` to forgeries. Only the selected files are hashed, with a cache under `root`."""
    specs = _iterate_simple_specs(settings, photos) if settings.simple else _iterate_specs(settings, photos)
    chosen = list(islice(specs, settings.count))
    digested = _add_digests({photo for spec in chosen for photo in spec.photos}, root, settings.max_value)
    return [replace(spec, photos=tuple(digested[photo] for photo in spec.photos)) for spec in chosen]


def _shuffle_photos(photos: list[SourceImage], limit: int, *seed: int) -> list[SourceImage]:
    return nsmallest(limit, photos, key=lambda photo: (hash_json(*seed, photo.name), photo.files))


def _iterate_simple_specs(settings: GeneratorConfig, photos: list[SourceImage]) -> Iterator[ForgerySpec]:
    hosts = _shuffle_photos(photos, len(photos), settings.seed)
    for index in count():
        epoch, position = divmod(index, len(hosts))
        kind = settings.kinds[epoch % len(settings.kinds)]
        pair = hosts[position], hosts[position ^ 1]
        yield ForgerySpec(index, kind, pair if kind == "splicing" else pair[:1])


def _iterate_specs(settings: GeneratorConfig, photos: list[SourceImage]) -> Iterator[ForgerySpec]:
    splices = "splicing" in settings.kinds
    first_round = _shuffle_photos(photos, len(photos) if splices else settings.count, settings.seed)
    donors = _assign_donors(first_round, settings.count) if splices else {}
    holes = cycle(product(settings.shapes, settings.areas))
    hosts = (  # each round is reshuffled, or a photo could get the same kind and hole every time
        photo
        for epoch in count()
        for photo in (_shuffle_photos(photos, len(photos), settings.seed, epoch) if epoch else first_round)
    )
    for index, host, kind in zip(count(), hosts, cycle(settings.kinds)):
        used = (host, donors[host]) if kind == "splicing" else (host,)
        yield ForgerySpec(index, kind, used, next(holes) if kind == "inpainting" else None)


def _assign_donors(photos: list[SourceImage], host_count: int) -> dict[SourceImage, SourceImage]:
    """Pair scenes as mutual donors, because arbitrary donors would connect all scenes into one group.

    The first is paired with the last, so that no host is also a donor while unused photos remain.
    """
    by_scene = defaultdict(list)
    for photo in photos:
        by_scene[photo.sources or photo.files].append(photo)
    scenes = list(by_scene.values())
    if len(scenes) < 2:
        raise HarnessError(
            "splicing needs photos of at least two scenes; add some, or leave it out of 'kinds'"
        )
    donors: dict[SourceImage, SourceImage] = {}
    for position, scene in enumerate(scenes[:host_count]):
        opposite = len(scenes) - 1 - position
        donors.update(zip(scene, cycle(scenes[opposite + (opposite == position)])))
    return donors


def _add_digests(
    photos: set[SourceImage], root: Path, max_value: int | None
) -> dict[SourceImage, SourceImage]:
    """Add digests, and derive missing sources from name and content. Identical files share a source."""
    paths = [file for photo in photos for file in photo.files]
    digests, range_dependent_paths = get_cached_digests(paths, root), find_range_dependent_images(paths, root)
    sources: dict[str, str] = {}
    digested = {}
    for photo in sorted(photos, key=lambda photo: photo.name):
        digest = "".join(digests[file] for file in photo.files)
        stem = normalize_filename(photo.files[0].stem).encode(errors="replace").decode()  # always valid UTF-8
        source = sources.setdefault(digest, f"photo/{stem}-{digest[:12]}")
        if max_value != FULL_RANGE and range_dependent_paths.intersection(photo.files):
            # Release 0.1.0 generated black forgeries from such a photo, under its plain digest.
            digest = hash_json(digest, "value range", max_value)
        files = tuple(file.absolute() for file in photo.files)  # a worker may have another working directory
        digested[photo] = SourceImage(photo.name, files, photo.sources or (source,), digest)
    return digested
