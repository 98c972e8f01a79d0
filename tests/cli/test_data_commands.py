"""Custom dataset layouts, `harness data check` and `audit`, and missing data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.data.image_io import read_image, resize_image
from harness.synthesis.source_images import list_bundled_photos
from tests.dummy_datasets import DummyDatasets
from tests.support import get_score_row, read_page_tables, replace_in_file, save_image

DIRECTORY_KEYS = "    images: images\n    masks: masks\n"
PAIRS = [(f"images/photo{n // 2}_{n}.png", f"masks/photo{n // 2}_{n}_gt.png") for n in range(24)]


def write_directory_layout():
    shutil.copytree("images", "set/Tp")
    shutil.copytree("masks", "set/Gt")
    return "folder: set"


def write_json_layout():
    save_image("clean/photo70_0.png", np.zeros((16, 16, 3), np.uint8))
    pairs = [[str(Path(image).absolute()), mask] for image, mask in PAIRS] + [
        ["clean/photo70_0.png", "Negative"]
    ]
    Path("lists").mkdir()
    Path("lists/set.json").write_text(json.dumps(pairs[::-1]))
    return "pairs: lists/set.json"


def write_csv_layout():
    Path("lists").mkdir()
    rows = [f"..\\{image}; ../{mask};" for image, mask in PAIRS]
    Path("lists/set.csv").write_bytes("\r\n".join(["\ufeffImage;MASK;", "", *rows, ";;"]).encode())
    return "pairs: lists/set.csv"


@pytest.mark.parametrize("layout", [write_directory_layout, write_json_layout, write_csv_layout])
def test_every_layout_gives_the_same_split_and_scores(run, harness, layout):
    before, entry = run().record, layout()
    replace_in_file("study.yaml", DIRECTORY_KEYS, f"    {entry}\n")
    after = run().record
    assert (after["data"][0]["split"], get_score_row(after, "tiny")) == (
        before["data"][0]["split"],
        get_score_row(before, "tiny"),
    )
    report = json.loads(harness("data", "check", entry.split()[1], "--json").stdout)
    assert (report["forged"], report["authentic"]) == (24, layout is write_json_layout)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.csv",
            "picture,label\nimages/a.png,masks/a.png",
            "a.csv:1: it must start with a header that has 'image' and 'mask'",
        ),
        ("a.csv", "image,mask\na,b,c.png,d.png", "a.csv:2: the row has 4 cells"),
        ("a.csv", "image,mask\nimages/photo0_0.png", "a.csv:2: the row has 1 cells"),
        (
            "a.csv",
            "image,mask\nimages/photo0_0.png,gone.png",
            "gone.png: is listed in a.csv, but there is no such",
        ),
        ("a.json", '[["a", "b"], ["c"]]', "entry 2 is not"),
        ("a.json", '[["a", "b"],]', "bad JSON"),
    ],
)
def test_invalid_list_file_error_names_cause(harness, project, name, text, message):
    Path(name).write_text(text)
    assert message in harness("data", "check", name, status=2).output


def test_generated_directory_keeps_sources_and_attributes(run, harness):
    DummyDatasets("data", 8).write_datasets("places2")
    harness("data", "make", "made", "--photos", "places2", "--count", "24", "--size", "32")
    replace_in_file("study.yaml", DIRECTORY_KEYS + "    source: '^(photo\\d+)_'\n", "    folder: made\n")
    record = run("--set", "tables=[{by: kind}]").record
    assert record["stages"][0]["tests"][0]["evidence"] == ["names", "content"]
    kinds = {kind for row in record["breakdowns"] for kind in row["where"].get("kind", [])}
    assert kinds == {"splicing", "copy-move", "inpainting"}


def test_check_reports_all_issues_and_counts_valid_samples(harness):
    root = DummyDatasets("data", 6).write_datasets("comofod") / "comofod/CoMoFoD_small_v2"
    (root / "001_F.png").write_bytes(b"")
    (root / "002_B.png").unlink()
    save_image(root / "003_B.png", np.zeros((40, 48), bool))
    save_image(root / "004_B.png", np.ones((4, 4), bool))
    report = json.loads(harness("data", "check", "comofod", "--json", status=2).stdout)
    assert report["forged"] == 2
    assert [(Path(issue["file"]).name, issue["reason"][:8]) for issue in report["problems"]] == [
        ("001_F.png", "is empty"),
        ("002_F.png", "has no m"),
        ("003_B.png", "marks no"),
        ("004_B.png", "is 4×4, "),
    ]


def write_forgeries(directory, hosts, first=0):
    """Write each of `hosts` with a noise patch at a different position, under uninformative names."""
    for number, host in enumerate(hosts, first):
        image = resize_image(read_image(list_bundled_photos()[host][0]), 128).copy()
        mask = np.zeros((128, 128), bool)
        mask[7 * number % 80 :, 23 * number % 80 :][:44, :44] = True
        image[mask] = np.random.default_rng(number).integers(0, 256, (44 * 44, 3))
        save_image(f"{directory}/Tp/{number}.jpg", image, quality=90)
        save_image(f"{directory}/Gt/{number}.png", mask)


HOSTS = ["astronaut", "coffee", "chelsea", "china", "ihc", "camera"]


def test_audit_groups_source_images_within_and_across_datasets(harness):
    write_forgeries("a", ["astronaut", "coffee", "astronaut", "chelsea"])
    write_forgeries("b", ["china", "coffee"], first=4)
    report = json.loads(harness("data", "audit", "a", "b", "--json").stdout)
    assert sorted(report["groups"]) == [["a/Tp/0.jpg", "a/Tp/2.jpg"], ["a/Tp/1.jpg", "b/Tp/5.jpg"]]
    assert [(row["sharing"], row["across"]) for row in report["datasets"]] == [(3, 1), (1, 1)]
    assert "b/Tp/5.jpg" in harness("data", "audit", "a", "b", "--files").stdout


@pytest.mark.parametrize(("by", "dropped", "leaked"), [("group", 6, [0, 0]), ("image", 0, [3, 2])])
def test_content_grouping_prevents_leaks_within_dataset_and_across_stages(run, by, dropped, leaked):
    write_forgeries("a", HOSTS * 3)
    write_forgeries("b", HOSTS, first=18)
    data = f"data={{a: {{folder: a, split: {{train: 12, val: 3, test: 3, by: {by}}}}}, b: {{folder: b}}}}"
    stages = "stages={main: {train_on: a, test_on: a}, later: {from: main, test_on: b}}"
    manifest = run("--set", data, "--set", "stages.main={train_on: a, test_on: a}").record["data"][0]["split"]
    train = json.loads(Path(f"runs/splits/a-{manifest}.json").read_text())["train"]
    trained_hosts = list(dict.fromkeys(int(name) % 6 for name in train))
    assert len(trained_hosts) == (4 if by == "group" else 6)
    for host in set(range(6)) - set(trained_hosts[:2]):
        Path(f"b/Tp/{18 + host}.jpg").unlink()
    main, later = run("--set", data, "--set", stages).record["stages"]
    assert (main["dropped"], [stage["tests"][0]["leaked"] for stage in (main, later)]) == (dropped, leaked)


@pytest.fixture
def partly_missing(project):
    split = "split: {train: 4, val: 2, test: 2}"
    replace_in_file(
        "study.yaml", "data:", f"data:\n  columbia: {{{split}}}\n  coverage:\n  cocoglide: {{{split}}}"
    )
    replace_in_file(
        "study.yaml",
        "[mine]}",
        "[mine, coverage]}\n  tune: {from: main, train_on: columbia, test_on: [cocoglide]}",
    )
    DummyDatasets("data", 8).write_datasets("cocoglide")


def test_missing_data_gives_one_message(run, partly_missing):
    message = run(status=2).stderr
    for part in (
        "Columbia is not in data/columbia",
        "ee.columbia.edu",
        "data/coverage",
        "wenbihan",
        "--skip-missing",
    ):
        assert message.count(part) == 1
    assert "CocoGlide" not in message and not Path("runs/cache").exists()


def test_skip_missing_writes_separate_partial_page(run, partly_missing):
    record = run("--skip-missing").record
    (page,) = Path("leaderboards").glob("study*.md")
    assert page.name != "study.md" and "**Partial:** run without Columbia and COVERAGE" in page.read_text()
    summary, columns = read_page_tables(page)[:2]
    cell = f"**{get_score_row(record, 'tiny')['value']:.3f}**"
    assert (summary[0][2], summary[1][2]) == ("Average F1", cell)
    assert columns[0][1::2] == ["mine F1", "COVERAGE (source and target) F1", "CocoGlide F1"]
    assert columns[1][1::2] == [cell, "no data", "no data"]
    shutil.rmtree("images")
    assert "No stage can be scored" in run("--skip-missing", status=2).stderr


def test_generated_forgeries_are_grouped_with_forgeries_of_same_source(harness, project):
    write_forgeries("b", HOSTS[:2])
    for host in HOSTS:
        save_image(
            f"photos/{host}.png",
            Image.fromarray(read_image(list_bundled_photos()[host][0])).resize((200, 120)),
        )
    split = "{train: 5, val: 1, by: image, seed: 1}"
    made = f"{{generate: {{photos: photos, count: 6, kinds: copy-move}}, split: {split}}}"
    settings = (
        "size=32",
        f"data={{made: {made}, b: {{folder: b}}}}",
        "stages.main={train_on: made, test_on: b}",
    )
    arguments = [word for setting in settings for word in ("--set", setting)]
    report = json.loads(harness("data", "split", "study.yaml", "--json", *arguments).stdout)
    trained = " ".join(json.loads(Path(report["splits"][0]["manifest"]).read_text())["train"])
    assert report["leaks"][0]["leaked"] == sum(host in trained for host in HOSTS[:2]) > 0


def test_incomplete_generated_directory_is_rejected(harness):
    harness("data", "make", "made", "--count", "6", "--size", "64")
    Path("made/pairs.csv").unlink()
    assert "not a finished dataset" in harness("data", "check", "made", status=2).stderr


def test_authentic_images_with_duplicate_names_do_not_change_split(run):
    def get_split_hash(pairs):
        Path("set.json").write_text(json.dumps(pairs))
        return run().record["data"][0]["split"]

    replace_in_file("study.yaml", DIRECTORY_KEYS, "    pairs: set.json\n")
    shutil.copytree("images", "real")
    save_image("blank.png", np.zeros((16, 16), bool))
    assert get_split_hash(PAIRS) == get_split_hash(
        PAIRS + [(image.replace("images", "real"), "blank.png") for image, _ in PAIRS]
    )


def test_mostly_white_masks_require_forged_setting(run):
    before = get_score_row(run().record, "tiny")
    for path in Path("masks").iterdir():
        save_image(path, ~np.asarray(Image.open(path)))
    assert "set 'forged: black'" in run(status=2).stderr
    assert get_score_row(run("--set", "data.mine.forged=black").record, "tiny") == before


def test_check_resolves_directory_names_and_rejects_unpaired_layouts(harness, project):
    write_directory_layout()
    Path("set").rename("CASIA1.0")
    assert "24 forged" in harness("data", "check", "CASIA1.0").stdout
    Path("CASIA1.0/Gt").rename("CASIA1.0/labels")
    assert "no masks were recognised" in harness("data", "check", "CASIA1.0", status=2).stderr
    root = (DummyDatasets("data", 3).write_datasets("casia1") / "casia1").rename("data/CASIA1")
    assert "6 forged" in harness("data", "check", "casia1").stdout
    shutil.copytree(root / "Sp", root / "Modified Tp/Tp")
    assert "holds most files twice" in harness("data", "check", "casia1", status=2).stderr
