"""List a dataset's files as its card describes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from operator import not_
from pathlib import Path

from harness.config.catalog import DATASETS, get_entry_name, normalize_name
from harness.config.data import DatasetConfig, MaskColour
from harness.config.validation import Settings, validate_node
from harness.config.yaml_loader import read_yaml
from harness.data.image_io import InvalidFileError
from harness.data.masks import read_mask
from harness.data.sample import DatasetIndex, FileIssue, Listing, Sample, normalize_label
from harness.data.sources.card_schema import (
    CardTemplates,
    ForgeryRules,
    PairTable,
    compile_path_pattern,
    read_card,
)
from harness.data.sources.list_files import Row, parse_table, read_text
from harness.data.sources.matching import (
    ARRAY_SUFFIXES,
    FilenameIndex,
    KeyedFile,
    ListedFile,
    Pairing,
    create_listing,
    iterate_image_files,
    normalize_filename,
    normalize_keys,
    pair_by_rewriting,
    pair_files,
    walk_files,
)
from harness.errors import HarnessError, MissingDataError


class CorrectedNames(Settings):
    """The current names of masks that other copies of a dataset store under outdated names."""

    masks: list[str]


def index_card_dataset(name: str, data: DatasetConfig, data_root: Path) -> DatasetIndex:
    """Index the files of the card `name` under `data_root`, with the settings of `data`."""
    if not read_card(DATASETS.find_path(name)).forgeries:
        return index_card_photos(name, data_root)
    reader = CardDatasetReader(name, data_root)
    forged, originals = reader.list_forgeries(data), reader.list_authentic()
    if not data.authentic:
        return replace(reader.create_index(forged, []), unused_authentic=originals)
    if not originals:
        raise HarnessError(f"'authentic: true', but {reader.root} holds no authentic images")
    return reader.create_index(forged, originals)


def index_card_photos(name: str, data_root: Path) -> DatasetIndex:
    """Index only the authentic images of the card `name` under `data_root`."""
    reader = CardDatasetReader(name, data_root)
    if not (originals := reader.list_authentic()):
        raise reader.create_missing_error("authentic images")
    return DatasetIndex(create_listing(originals, []), reader.card.title, reader.card.credit)


def find_card_directory(name: str, data_root: Path) -> Path:
    """Return the directory of the card `name` in `data_root`, in any letter case and with `_` for `-`."""
    if (exact := data_root / name).is_dir() or not data_root.is_dir():
        return exact
    return next((path for path in sorted(data_root.iterdir()) if normalize_name(path.name) == name), exact)


class CardDatasetReader:
    """Lists the files of a user's copy of the dataset that the card `name` describes."""

    def __init__(self, name: str, data_root: Path) -> None:
        path = DATASETS.find_path(name)
        self.card, self.root = read_card(path), find_card_directory(get_entry_name(path), data_root)
        self.corrected_names_path = path.parent / "corrected-names" / path.name
        files = iterate_image_files(self.root, extra_suffixes=ARRAY_SUFFIXES) if self.root.is_dir() else []
        self.mask_candidates = list(files)
        self.images = [file for file in self.mask_candidates if not file.is_array]
        self.empty_images: list[KeyedFile] = []  # those that `skip_empty_files` has excluded

    def create_index(self, forged: Listing, originals: list[Sample]) -> DatasetIndex:
        """Combine `forged` and `originals`, and compare their counts with the card's."""
        rules, authentic_rules = self.card.forgeries, self.card.authentic
        base_count = sum(not sample.variant_of for sample in forged.samples)
        deficit = rules.count - base_count if rules and rules.count else 0
        listing = create_listing(forged.samples + originals, forged.issues)
        empty_names = [file.keys["name"] for file in self.empty_images]
        if empty_names:
            note = f"{len(empty_names):,} empty image files are skipped, such as {self.empty_images[0].path}"
            listing = replace(listing, notes=[note])
        return DatasetIndex(
            listing,
            self.card.title,
            self.card.credit,
            max(deficit - len(forged.issues), 0),
            max(-deficit, 0),
            published_authentic_count=authentic_rules.count if authentic_rules else None,
            forgery_pattern=rules.images if rules else None,
            authentic_pattern=authentic_rules.images if authentic_rules else None,
            excluded_names=frozenset(
                map(normalize_filename, [*rules.leave_out, *empty_names] if rules else ())
            ),
        )

    def create_missing_error(self, description: str) -> MissingDataError:
        title, download = self.card.title, self.card.download
        remedy = f"Get it from {download} and unpack it there" if download else "Put it there"
        if self.images:
            return MissingDataError(f"{self.root} lacks the {description} of {title}. {remedy}")
        return MissingDataError(f"{title} is not in {self.root}. {remedy}")

    def list_forgeries(self, data: DatasetConfig) -> Listing:
        if not (rules := self.card.forgeries):
            raise HarnessError(f"{self.card.title} holds photos only; name it as 'photos' under 'generate'")
        for key, is_unavailable in (
            ("variants", data.variants and not rules.variants),
            ("copy_source", not data.copy_source and not rules.separates_copy_source),
        ):
            if is_unavailable:
                raise HarnessError(f"the card of {self.card.title} has no '{key}'; remove that setting")
        pairing = self._pair_forgeries(rules)
        if len(pairing.conflicts) > max(len(pairing.pairs), 1):
            directories = " and ".join(dict.fromkeys(str(file.path.parent) for file in pairing.conflicts[0]))
            raise HarnessError(
                f"{self.root} holds most files twice, as in {directories}; keep one copy there"
            )
        listing = Listing(list(self._create_forgeries(rules, pairing)), pairing.issues)
        if rules.copy_source and data.copy_source:
            listing = _add_copy_sources(listing, _match_files(self.mask_candidates, rules.copy_source))
        if not data.copy_source:
            listing = replace(listing, samples=[sample.remove_copy_source() for sample in listing.samples])
        if rules.variants and data.variants:
            listing = _add_variants(listing, _match_files(self.images, rules.variants))
        return listing

    def list_authentic(self) -> list[Sample]:
        rules, forgeries = self.card.authentic, self.card.forgeries
        files = _match_files(self.images, rules.images) if rules else []
        if forgeries and (table := forgeries.table) and self.images:
            image_index = _index_files(_match_files(self.images, forgeries.images))
            unmasked = [row for row in self._rows if not row.cells[normalize_label(table.mask)]]
            files += [file for row in unmasked for file in image_index[_get_cell_path(row, table.image)]]
        templates, samples = CardTemplates(rules, self.card.title) if rules else None, []
        for file in files:
            name = file.keys.get("name") or normalize_filename(file.path.stem)
            sources, attributes = templates.substitute(file.keys) if templates else ((), {})
            samples.append(
                Sample(f"authentic/{name}", file.path, None, sources=sources, attributes=attributes)
            )
        return samples

    def _find_masks(self, rules: ForgeryRules) -> list[KeyedFile]:
        """List the masks. One whose `pair_by` capture matches a corrected name takes that name's captures."""
        masks = _match_files(self.mask_candidates, rules.masks)
        if not self.corrected_names_path.is_file():
            return masks
        key, pattern, corrections = rules.pair_by[-1], compile_path_pattern(rules.masks), {}
        for name in validate_node(CorrectedNames, read_yaml(self.corrected_names_path)).masks:
            if not (match := pattern.search(normalize_filename(name))) or key not in match.groupdict():
                raise HarnessError(
                    f"{self.corrected_names_path}: 'forgeries.masks' does not capture '{key}' from '{name}'"
                )
            corrections[match[key]] = match.groupdict("")
        return [KeyedFile(mask.path, corrections.get(mask.keys.get(key), mask.keys)) for mask in masks]

    def _pair_forgeries(self, rules: ForgeryRules) -> Pairing:
        masks = self._find_masks(rules)
        other_patterns = [rules.masks, *([self.card.authentic.images] if self.card.authentic else [])]
        excluded_names = set(map(normalize_filename, rules.leave_out))
        images = _match_files(self.images, rules.images, other_patterns)
        if not masks:
            raise self.create_missing_error("masks")
        if not images and rules.images_from:
            image_reader = CardDatasetReader(rules.images_from, self.root.parent)
            if not (images := _match_files(image_reader.images, rules.images)):
                error = image_reader.create_missing_error("images")
                raise MissingDataError(f"{self.card.title} uses images of another dataset: {error}")
        if not images:
            raise self.create_missing_error("images")
        images = [file for file in images if excluded_names.isdisjoint(file.keys.values())]
        if rules.skip_empty_files:
            is_empty = [_is_empty_file(file.path) for file in images]
            self.empty_images = list(compress(images, is_empty))
            images = list(compress(images, map(not_, is_empty)))
        if rules.mask_name:
            return pair_by_rewriting(images, masks, rules.mask_name)
        if rules.table:
            return self._pair_by_table(rules.table, images, masks)
        if rules.images_from:  # keep only the images that have a mask
            mask_keys = {(key, mask.keys[key]) for mask in masks for key in rules.pair_by}
            images = [file for file in images if mask_keys & file.keys.items()]
        return pair_files(images, masks, rules.pair_by)

    @cached_property
    def _rows(self) -> list[Row]:
        assert self.card.forgeries and self.card.forgeries.table
        table = self.card.forgeries.table
        paths = [
            path
            for path in walk_files(self.root)
            if normalize_filename(path.name) == normalize_filename(table.file)
        ]
        if not paths:
            raise self.create_missing_error(table.file)
        if len(paths) > 1:
            raise HarnessError(f"{self.root} holds {table.file} {len(paths)} times; keep one copy")
        return parse_table(paths[0], read_text(paths[0]), [table.image, table.mask])

    def _pair_by_table(self, table: PairTable, images: list[KeyedFile], masks: list[KeyedFile]) -> Pairing:
        """Rows may share a mask. A row whose image is absent counts as a missing forgery."""
        image_index, mask_index = _index_files(images), _index_files(masks)
        pairs, issues = [], []
        for row in self._rows:
            row_images = _add_row_keys(image_index[_get_cell_path(row, table.image)], row)
            if row_images and (mask_path := _get_cell_path(row, table.mask)):
                pairing = pair_files(row_images, _add_row_keys(mask_index[mask_path], row), ["row"])
                pairs += pairing.pairs
                issues += pairing.issues
        if not pairs and not issues:
            raise HarnessError(f"no row of {table.file} names an image under {self.root}")
        return Pairing(pairs, issues, [])

    def _create_forgeries(self, rules: ForgeryRules, pairing: Pairing) -> Iterator[Sample]:
        templates, repairs = CardTemplates(rules, self.card.title), normalize_keys(rules.repairs)
        for image, mask in pairing.pairs:
            captures = image.keys if rules.mask_name else image.keys | mask.keys
            repair = repairs.get(captures["name"]) or repairs.get("*")
            if repair == "mostly-forged":
                repair = "invert" if _is_mostly_unmarked(mask.path, rules.forged) else None
            sources, attributes = templates.substitute(captures)
            yield Sample(captures["name"], image.path, mask.path, rules.forged, repair, sources, attributes)


def _is_empty_file(path: Path) -> bool:
    try:
        return not path.stat().st_size
    except OSError:  # reported later, by decoding
        return False


def _is_mostly_unmarked(mask: Path, forged: MaskColour) -> bool:
    try:
        return bool(read_mask(mask, forged).mean() < 0.5)
    except InvalidFileError:  # reported later, by decoding
        return False


def _match_files(files: list[ListedFile], pattern: str, excluded: Sequence[str] = ()) -> list[KeyedFile]:
    """Return the `files` whose normalized names match `pattern` and none of the `excluded` patterns."""
    for other in map(compile_path_pattern, excluded):
        files = [file for file in files if not other.search(file.name)]
    search = compile_path_pattern(pattern).search
    return [KeyedFile(path, match.groupdict("")) for path, name, _ in files if (match := search(name))]


def _index_files(files: list[KeyedFile]) -> FilenameIndex[KeyedFile]:
    """Index `files` by path suffix, since a table's paths may be relative to any directory."""
    index = FilenameIndex[KeyedFile]()
    for file in files:
        index.add(file.path.as_posix(), file)
    return index


def _get_cell_path(row: Row, column: str) -> str:
    return normalize_filename(row.cells[normalize_label(column)].replace("\\", "/")).removeprefix("./")


def _add_row_keys(files: list[KeyedFile], row: Row) -> list[KeyedFile]:
    cells = {column: normalize_filename(cell) for column, cell in row.cells.items()}
    return [KeyedFile(file.path, cells | file.keys | {"row": str(row.line)}) for file in files]


def _add_copy_sources(listing: Listing, masks: list[KeyedFile]) -> Listing:
    samples = {sample.image: sample for sample in listing.samples}
    pairing = pair_files([KeyedFile(path, {"name": samples[path].name}) for path in samples], masks, ["name"])
    issues = [FileIssue(issue.file, f"{issue.reason} (for the copy's source)") for issue in pairing.issues]
    paired = [replace(samples[image.path], copy_source=mask.path) for image, mask in pairing.pairs]
    return Listing(paired, listing.issues + issues)


def _add_variants(listing: Listing, files: list[KeyedFile]) -> Listing:
    def tag_variant(sample: Sample, variant: str) -> Sample:
        return replace(sample, attributes={**sample.attributes, "variant": variant})

    bases = {sample.name: sample for sample in listing.samples}
    samples = [tag_variant(sample, "none") for sample in listing.samples]
    for file in files:
        if base := bases.get(file.keys["name"]):
            variant = file.keys["variant"]
            processed = replace(base, name=f"{base.name}/{variant}", image=file.path, variant_of=base.name)
            samples.append(tag_variant(processed, variant))
    return Listing(samples, listing.issues)
