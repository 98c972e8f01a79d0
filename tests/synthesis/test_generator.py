"""Generated datasets: source selection, inpainters, caching and export."""

import csv
import json
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from harness.config.data import GeneratorConfig
from harness.data.cache import CacheStore
from harness.data.image_io import read_image
from harness.data.sample import DataError
from harness.errors import HarnessError, MissingDataError
from harness.synthesis import inpainters, rendering
from harness.synthesis.generator import check_generator, generate_forgeries
from harness.utils.filesystem import read_checksummed_json
from harness.utils.grouping import find_connected_groups
from harness.utils.hashing import hash_file
from tests.stubs import write_lama_stub, write_mi_gan_stub
from tests.support import read_sample, save_image

DATA, ROOT = Path("data"), Path("runs/generated")
MODEL_STUBS = {"lama": write_lama_stub, "mi-gan": write_mi_gan_stub}


def create_photo(index, shape=(32, 32)):
    """Each channel has a range of its own, so that a swap shows, and none holds the blank's grey."""
    return (np.random.default_rng(index).integers(0, 40, (*shape, 3)) + np.array([10, 70, 200])).astype(
        np.uint8
    )


@pytest.fixture(autouse=True)
def photos(working_directory):
    return [save_image(f"photos/p{index}.png", create_photo(index)) for index in range(12)]


def create_settings(**overrides):
    return GeneratorConfig(**{"photos": "photos", "count": 9, "kinds": "inpainting", **overrides})


def generate_samples(size=32, **overrides):
    return generate_forgeries("x", create_settings(**overrides), size, DATA, ROOT).listing.samples


def get_host_photo(sample):
    return create_photo(int(sample.name.rpartition("-p")[2]))


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in Path(directory).rglob("[!.]*.*")
    }


@pytest.fixture
def command(harness):
    def run_command(out, *arguments, status=0):
        common = ["--photos", "photos", "--count", "9", "--size", "32", "--kinds", "inpainting"]
        return harness("data", "make", out, *common, *arguments, status=status)

    return run_command


@pytest.mark.parametrize("inpainter", ["telea", "navier-stokes", "exemplar", "lama", "mi-gan"])
def test_every_inpainter_fills_the_same_holes_and_nothing_else(inpainter):
    if inpainter == "exemplar":
        pytest.importorskip("gmic")
    weights = MODEL_STUBS[inpainter]("w.onnx") if inpainter in MODEL_STUBS else None
    for actual, telea in zip(
        generate_samples(inpainter=inpainter, weights=weights), generate_samples(), strict=True
    ):
        (image, mask), (other, same_mask) = read_sample(actual), read_sample(telea)
        assert (actual.name, actual.sources) == (telea.name, telea.sources)
        assert actual.attributes == telea.attributes | {"inpainter": inpainter}
        np.testing.assert_array_equal(mask, same_mask)
        np.testing.assert_array_equal(image[~mask], get_host_photo(actual)[~mask])
        assert (image != get_host_photo(actual)).any(axis=2)[mask].mean() > 0.9
        assert (image != other).any() == (inpainter != "telea")
        assert np.abs(image[mask] - [30, 90, 220]).max() < 25
        if weights:  # the known pixels' mean right to the rim, with none of the blank mixed in
            assert np.abs(image[mask] - get_host_photo(actual)[~mask].mean(axis=0)).max() < 2
        if inpainter == "exemplar":
            assert set(map(tuple, image[mask])) <= set(map(tuple, image[~mask]))


def test_the_exemplar_inpainter_continues_a_pattern_exactly():
    pytest.importorskip("gmic")
    tiles, hole = np.tile(create_photo(0, (4, 6)), (16, 11, 1))[:, :64], np.zeros((64, 64), bool)
    hole[20:34, 30:50] = True
    np.testing.assert_array_equal(
        inpainters.load_exemplar_inpainter()(inpainters.erase_hole(tiles, hole), hole), tiles
    )


def test_exemplar_retries_smaller_patches_or_raises():
    pytest.importorskip("gmic")
    fill, hole = inpainters.load_exemplar_inpainter(), np.ones((64, 64), bool)
    hole[:5] = False  # too thin for a whole patch of the first size
    image = create_photo(0, (64, 64))
    assert set(map(tuple, fill(inpainters.erase_hole(image, hole), hole)[hole])) <= set(
        map(tuple, image[~hole])
    )
    hole[:] = True
    hole[30, 30] = False
    with pytest.raises(HarnessError, match="no patch"):
        fill(inpainters.erase_hole(image, hole), hole)


def test_lama_takes_an_image_larger_than_its_graph():
    save_image("large/a.png", np.full((700, 700, 3), [20, 60, 230], np.uint8))
    (sample,) = generate_samples(
        700, photos="large", count=1, inpainter="lama", weights=write_lama_stub("w.onnx")
    )
    assert np.abs(read_sample(sample)[0] - [20, 60, 230]).max() <= 1


def test_holes_are_balanced_and_photos_repeat_only_after_a_full_round():
    samples = generate_samples(count=27)
    cells = Counter((sample.attributes["shape"], sample.attributes["area"]) for sample in samples)
    assert cells == {(s, a): 3 for s in ("circle", "rectangle", "irregular") for a in ("1%", "5%", "10%")}
    for sample in samples:
        assert 100 * read_sample(sample)[1].mean() == pytest.approx(
            int(sample.attributes["area"][:-1]), rel=0.05
        )
    assert [len({sample.sources for sample in samples[start : start + 12]}) for start in (0, 12)] == [12, 12]


def test_copy_moves_mark_the_source_by_default():
    for both, alone in zip(
        generate_samples(kinds="copy-move"), generate_samples(kinds="copy-move", mark="target"), strict=True
    ):
        (image, mask), (same_image, target) = read_sample(both), read_sample(alone)
        np.testing.assert_array_equal(image, same_image)
        np.testing.assert_array_equal((image != get_host_photo(both)).any(axis=2), target)
        assert mask[target].all() and 1.5 < mask.sum() / target.sum() < 3


@pytest.mark.parametrize(("number", "largest"), [(12, 2), (11, 3)])
def test_splicing_keeps_groups_small(photos, number, largest):
    for path in photos[number:]:
        path.unlink()
    samples = generate_samples(kinds="splicing", count=36)
    by_name = {sample.name: sample.sources for sample in samples}
    sizes = [
        len({source for name in group for source in by_name[name]})
        for group in find_connected_groups(by_name)
    ]
    assert max(sizes) == largest and all(len(sample.sources) == 2 for sample in samples)
    assert len({source for sample in samples[:5] for source in sample.sources}) == 10


def test_one_photo_cannot_be_spliced():
    save_image("one/a.png", create_photo(0))
    with pytest.raises(HarnessError, match="at least two scenes"):
        generate_samples(photos="one", kinds="splicing")


def test_the_choice_follows_from_seed_and_names_and_not_from_nesting(photos):
    for index, path in enumerate(photos):
        save_image(f"nested/{9 - index % 4}/deeper/{path.name}", create_photo(index))
    flat, nested = generate_samples(), generate_samples(photos="nested")
    assert [(sample.name, sample.sources, sample.image) for sample in flat] == [
        (sample.name, sample.sources, sample.image) for sample in nested
    ]
    assert [sample.name for sample in generate_samples(seed=1)] != [sample.name for sample in flat]


def test_sources_are_distinguished_by_content():
    for path, index in (("a/1", 0), ("b/1", 1), ("b/copy", 1)):
        save_image(f"twins/{path}.png", create_photo(index))
    assert sorted(
        Counter(sample.sources for sample in generate_samples(photos="twins", count=3)).values()
    ) == [1, 2]


def test_a_photo_gives_its_central_square_unresampled():
    save_image("wide/a.png", create_photo(0, (32, 48)))
    image, mask = read_sample(generate_samples(photos="wide", count=1)[0])
    np.testing.assert_array_equal(image[~mask], create_photo(0, (32, 48))[:, 8:40][~mask])


def test_a_cards_photos_keep_their_sources_and_credit(working_directory):
    for index in (1, 2):
        save_image(f"data/casia1/Au/Au_ani_000{index}.jpg", create_photo(index))
    before = read_files(DATA)
    found = generate_forgeries(
        "x", create_settings(photos="casia1", count=2), 32, working_directory / DATA, ROOT
    )
    assert {sample.sources for sample in found.listing.samples} == {("casia/ani0001",), ("casia/ani0002",)}
    assert all(words in found.credit for words in ("CASIA v1", "Dong", "Telea", "seed 0"))
    assert str(working_directory) not in found.credit and read_files(DATA) == before


def test_only_the_chosen_photos_are_read_and_all_bad_ones_are_named(photos):
    chosen = [f"{sample.name.rpartition('-')[2]}.png" for sample in generate_samples(count=3)]
    digested = read_checksummed_json(ROOT / "digests.json")
    assert {Path(path).name for path in digested} == set(chosen)
    for path in photos:
        path.write_text("broken")
    with pytest.raises(DataError, match="3 problems") as caught:
        generate_samples(count=3)
    assert all(name in str(caught.value) for name in chosen)


def test_only_what_changed_is_regenerated(capsys):
    first = generate_samples()
    save_image(f"photos/{first[4].name.rpartition('-')[2]}.png", create_photo(99))
    first[7].mask.unlink()
    capsys.readouterr()
    second = generate_samples(count=10)
    assert capsys.readouterr().err == "x: generated 3 forgeries\n"
    image, mask = read_sample(second[4])
    np.testing.assert_array_equal(image[~mask], create_photo(99)[~mask])
    for change in ({"seed": 1}, {"areas": 20}, {"shapes": "irregular"}, {"size": 40}):
        assert hash_file(generate_samples(count=1, **change)[0].mask) != hash_file(first[0].mask)


def test_changed_weights_are_detected_and_invalid_ones_reported():
    overrides = {"count": 1, "inpainter": "lama", "weights": write_lama_stub("w.onnx")}
    generate_samples(**overrides)
    write_mi_gan_stub("w.onnx")
    with pytest.raises(HarnessError, match=r"w\.onnx does not work as LaMa"):
        generate_samples(**overrides)
    Path("w.onnx").write_text("<html>")
    with pytest.raises(HarnessError, match=r"w\.onnx does not work as LaMa"):
        generate_samples(**overrides)


def test_a_graph_with_another_output_range_is_rejected():
    with pytest.raises(ValueError, match="0 to 255"):
        inpainters.ONNX_INPAINTERS["lama"].fill(
            lambda image, mask: image, create_photo(0), np.eye(32, dtype=bool)
        )


def test_a_second_run_reads_no_image_and_imports_no_network_library():
    overrides = create_settings(inpainter="mi-gan", weights=write_mi_gan_stub("w.onnx"))
    generate_forgeries("x", overrides, 32, DATA, ROOT)
    script = f"""
import sys
from pathlib import Path
from harness.config.data import GeneratorConfig
from harness.synthesis.generator import check_generator
from harness.synthesis.generator import generate_forgeries
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
arguments = GeneratorConfig(**{overrides.model_dump()}), 32, Path("data"), Path("{ROOT.as_posix()}")
check_generator(*arguments)
assert len(generate_forgeries("x", *arguments).listing.samples) == 9
assert opened and not [name for name in opened if name.endswith((".png", ".onnx"))]
assert not {{"torch", "onnxruntime"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_all_that_is_missing_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setitem(sys.modules, "gmic", None)
    with pytest.raises(
        MissingDataError, match=r"(?s)CASIA v1.*\[deep-inpainters\].*w\.onnx.*huggingface\.co"
    ):
        check_generator(create_settings(photos="casia1", inpainter="lama", weights="w.onnx"), 32, DATA, ROOT)
    with pytest.raises(MissingDataError, match=r"(?s)did you mean 'casia1'.*\[exemplar\]"):
        check_generator(create_settings(photos="cassia1", inpainter="exemplar"), 32, DATA, ROOT)
    with pytest.raises(MissingDataError, match="--export-holes"):
        check_generator(create_settings(filled="filled"), 32, DATA, ROOT)


def test_hub_weights_are_pinned_and_checked(monkeypatch):
    network, requests = inpainters.ONNX_INPAINTERS["mi-gan"], []

    def download(*arguments, revision):
        requests.append((*arguments, revision))
        return Path("hub.onnx").resolve(strict=True)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(MissingDataError, match=f"{network.revision}/{network.file}, and name the file"):
        check_generator(create_settings(inpainter="mi-gan"), 32, DATA, ROOT)
    write_mi_gan_stub("hub.onnx")
    with pytest.raises(HarnessError, match="SHA-256"):
        generate_samples(inpainter="mi-gan")
    monkeypatch.setitem(
        inpainters.ONNX_INPAINTERS, "mi-gan", replace(network, digest=hash_file(Path("hub.onnx")))
    )
    assert generate_samples(inpainter="mi-gan") == generate_samples(inpainter="mi-gan")
    assert requests == [(network.repository, network.file, network.revision)] * 3


def test_cached_dataset_is_reused_unless_remaining_inputs_changed(capsys):
    overrides = {"inpainter": "mi-gan", "weights": write_mi_gan_stub("w.onnx")}
    first = generate_samples(**overrides)
    Path("w.onnx").unlink()
    save_image(f"photos/{first[0].name.rpartition('-')[2]}.png", create_photo(99))
    with pytest.raises(MissingDataError, match=r"w\.onnx"):
        generate_samples(**overrides)
    shutil.rmtree("photos")
    check_generator(create_settings(**overrides), 32, DATA, ROOT)
    assert (
        generate_samples(**overrides) == first and "photos and weights are missing" in capsys.readouterr().err
    )
    first[0].image.unlink()
    with pytest.raises(MissingDataError):
        check_generator(create_settings(**overrides), 32, DATA, ROOT)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kinds": "splicing", "inpainter": "lama"}, "'inpainter' is a setting of inpainting"),
        ({"rotation": 5}, "'rotation' is a setting of copy-move and splicing"),
        ({"weights": "w.onnx"}, "only with the inpainters lama"),
        ({"filled": "f", "inpainter": "lama"}, "keep only one"),
        ({"filled_by": "sdxl"}, "add that directory"),
        ({"simple": True}, "'photos' cannot be combined with 'simple'"),
    ],
)
def test_a_setting_that_would_do_nothing_is_rejected(overrides, message):
    with pytest.raises(ValidationError, match=message):
        create_settings(**overrides)


def test_make_writes_what_a_protocol_generates(command):
    kinds = ["splicing", "copy-move", "inpainting"]
    report = json.loads(command("out", "--kinds", ",".join(kinds), "--areas", "5%,10", "--json").stdout)
    assert (report["count"], report["new"]) == (9, 9)
    rows = list(csv.DictReader(Path("out/pairs.csv").read_text(encoding="utf-8").splitlines()))
    assert list(rows[0]) == ["image", "mask", "source", "donor", "kind", "shape", "area", "inpainter"]
    for row, sample in zip(rows, generate_samples(kinds=kinds, areas=[5, 10]), strict=True):
        assert Path("out", row.pop("image")).read_bytes() == sample.image.read_bytes()
        assert Path("out", row.pop("mask")).read_bytes() == sample.mask.read_bytes()
        assert tuple(filter(None, [row.pop("source"), row.pop("donor")])) == sample.sources
        assert {key: value for key, value in row.items() if value} == sample.attributes


@pytest.mark.parametrize("inpainter", ["exemplar", "mi-gan"])  # in processes, and in threads
def test_any_number_of_workers_writes_the_same_bytes(command, inpainter):
    if inpainter == "exemplar":
        pytest.importorskip("gmic")
    weights = ["--weights", write_mi_gan_stub("w.onnx")] if inpainter == "mi-gan" else []
    for workers in "12":
        command(workers, "--inpainter", inpainter, *weights, "--workers", workers)
    assert read_files("1") == read_files("2") and len(read_files("1")) == 19


def test_make_resumes_and_follows_its_photos(command, monkeypatch, photos):
    def stop_at_the_fifth(spec, *arguments, render_forgery=rendering.render_forgery):
        if spec.index == 4:
            raise KeyboardInterrupt
        return render_forgery(spec, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(rendering, "render_forgery", stop_at_the_fifth)
        command("out", status=130)
    assert not Path("out/pairs.csv").exists()
    assert "(5 new)" in command("out").stdout and "(0 new)" in command("out").stdout
    for path in photos[:4]:
        path.unlink()
    save_image(photos[5], create_photo(99))
    command("out")
    command("fresh")
    assert read_files("out") == read_files("fresh")


def test_make_rejects_conflicting_output_directories(command):
    command("out")
    Path("out/notes.txt").write_text("mine")
    before = read_files("out")
    assert "other settings (seed)" in command("out", "--seed", "1", status=2).stderr
    assert "other files, such as notes.txt" in command("out", status=2).stderr
    assert read_files("out") == before
    assert "inside photos" in command("photos/out", status=2).stderr
    assert "did you mean 'lama'" in command("new", "--inpainter", "lamma", status=2).stderr


@pytest.fixture
def filled(command):
    """Simulate an external tool that fills holes with green, perturbs other pixels and extends filenames."""
    command("holes", "--export-holes")
    paths = []
    for path in sorted(Path("holes/holed").iterdir()):
        image, mask = read_image(path), read_image(Path("holes/masks", path.name)) == 255
        assert (image[mask] == 128).all()
        paths.append(
            save_image(f"filled/1{path.stem}_out.png", np.where(mask, np.uint8([0, 255, 0]), image + 3))
        )
    return paths


def test_only_the_hole_is_taken_from_an_outside_tool(filled):
    for actual, telea in zip(
        generate_samples(filled="filled", filled_by="paint"), generate_samples(), strict=True
    ):
        mask = read_sample(telea)[1]
        assert actual.name == telea.name and actual.attributes["inpainter"] == "paint"
        np.testing.assert_equal(
            read_sample(actual), (np.where(mask[..., None], [0, 255, 0], get_host_photo(actual)), mask)
        )
    save_image(filled[0], read_image(filled[0]) | 1)
    image, mask = read_sample(generate_samples(filled="filled", filled_by="paint")[0])
    assert (image[mask] == [1, 255, 1]).all()


def test_invalid_filled_images_are_reported_and_recoverable(filled, command):
    def get_error_output(*arguments):
        return command("out", "--filled", "filled", *arguments, status=2).stderr

    good = {path: path.read_bytes() for path in filled}
    assert "was filled for these photos, seed" in get_error_output("--seed", "1")
    filled[0].unlink()
    filled[1].rename(filled[1].with_suffix(".jpg"))
    assert all(words in get_error_output() for words in ("2 problems", "is missing", "is lossy"))
    filled[1].with_suffix(".jpg").unlink()
    shutil.copy(min(Path("holes/holed").iterdir()), filled[0])
    save_image(filled[1], create_photo(0, (64, 64)))
    save_image(filled[2], 255 - read_image(filled[2]))
    assert all(
        words in get_error_output() for words in ("3 problems", "blank hole", "64×64", "does not show")
    )
    for path, data in good.items():
        path.write_bytes(data)
    assert "(3 new)" in command("out", "--filled", "filled").stdout


def test_generated_data_counts_by_its_pixels_and_not_by_their_compression(working_directory):
    samples = generate_samples()

    def get_digests():
        cached_samples, _ = CacheStore(Path("runs/cache"), 16).load_samples("made", samples)
        return [cached_sample.content_hash for cached_sample in cached_samples]

    Path("runs/cache").mkdir()
    before, image, stored = get_digests(), samples[0].image, samples[0].image.read_bytes()
    Image.fromarray(pixels := read_image(image).copy()).save(image, compress_level=0)
    assert image.read_bytes() != stored and get_digests() == before
    pixels[0, 0, 0] ^= 1
    Image.fromarray(pixels).save(image)
    assert get_digests()[0] != before[0] and get_digests()[1:] == before[1:]
