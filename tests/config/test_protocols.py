import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness.config.catalog import DATASETS, PROTOCOLS
from harness.data.sources.card_schema import read_card
from harness.errors import HarnessError
from harness.runner.plan import make_plan
from tests.support import PROTOCOL, replace_in_file

pytestmark = pytest.mark.usefixtures("project")


def get_training_configs(*arguments, **options):
    return {(job.spec.label, job.stage): job.training_config for job in make_plan(*arguments, **options).jobs}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs: 3", "epoch: 3", "study.yaml:11:3: train: unknown key 'epoch'; did you mean 'epochs'?"),
        ("epochs: 3", "epochs: yes", "study.yaml:11:3: train.epochs: should be a valid integer, not 'yes'"),
        ("epochs: 3", "epochs: true", "study.yaml:11:3: train.epochs: should be a valid integer"),
        ("epochs: 3", "epochs: 0", "study.yaml:11:3: train.epochs: should be greater than 0"),
        ("batch: 4", "epochs: 4", "study.yaml:12:3: 'epochs' is repeated (first at study.yaml:11:3)"),
        ("batch: 4", "batch:", "study.yaml:12:3: train.batch: has no value"),
        ("batch: 4", "batch: '4'", "should be a whole number, with no quotes"),
        ("title: Study", "title:\N{NO-BREAK SPACE}Study", "no-break space"),
        ("  batch: 4", "\tbatch: 4", "indent with spaces"),
        ("[tiny]", "[tripnet]", "study.yaml:9:13: unknown detector 'tripnet'; did you mean 'tripinet'?"),
        ("[tiny]", "[tiny, tiny]", "two rows are called 'tiny'"),
        (
            "[tiny]",
            "[{name: tiny, options: {widht: 2}}]",
            "9:36: tiny.options: unknown key 'widht'; did you mean 'width'?",
        ),
        (
            "[tiny]",
            "[{name: tiny, options: {width: wide}}]",
            "9:36: tiny.options.width: should be a valid integer",
        ),
        (
            "[tiny]",
            "[{name: tiny, train: {bach: 2}}]",
            "9:34: train: unknown key 'bach'; did you mean 'batch'?",
        ),
        ("[tiny]", "[{name: tripinet, options: {rgb: cats}}]", "did you mean 'cat'?"),
        (
            "name: adam",
            "name: adma",
            "13:15: train.optimizer.name: unknown value 'adma'; did you mean 'adam'?",
        ),
        ("lr: 3e-2", "momentum: 0.5", "'momentum' is a setting of sgd, not adam"),
        ("lr: 3e-2", "lr:3e-2", "put a space after the colon"),
        ("hflip,", "hflp,", "14:13: train.augment.0: unknown value 'hflp'; did you mean 'hflip'?"),
        ("val: 4", "vall: 4", "8:24: data.mine.split: unknown key 'vall'; did you mean 'val'?"),
        ("val: 4", "val: 4.5", "a whole count or a fraction"),
        ("val: 4, ", "", "give it a split with 'train' and 'val' sizes"),
        ("train_on: mine", "train_on: mien", "16:10: 'mien' is not under 'data'; did you mean 'mine'?"),
        ("train_on: mine", "from: main, train_on: mine", "16:10: no earlier stage is named 'main'"),
        ("data:", "data:\n  casia: {}", "4:3: unknown dataset 'casia'; did you mean 'casia2'?"),
        ("test_on: [mine]", "test_on: columbia", "'columbia' is not under 'data'; add it there"),
        ("title: Study", "title: !!python/name:os.system", "1:1: YAML tags are not allowed"),
        ("title: Study", "title: &a [*a]", "an alias contains itself"),
        ("title: Study", "extends: dmeo", "1:1: unknown protocol 'dmeo'; did you mean 'demo'?"),
        (PROTOCOL, "", "study.yaml:1:1: expected a mapping with keys"),
    ],
)
def test_invalid_protocol_error_has_location_and_hint(harness, old, new, message):
    replace_in_file("study.yaml", old, new)
    assert message in harness("run", "study.yaml", "--dry-run", status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    Path("saved.yaml").write_bytes(PROTOCOL.replace("\n", "\r\n").encode(encoding))
    assert make_plan("saved.yaml").protocol == make_plan("study.yaml").protocol


def test_a_card_with_no_settings_needs_only_its_name():
    replace_in_file("study.yaml", "data:", "data:\n  columbia:")
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [columbia]")
    Path("study.yaml").rename("STUDY.YAML")
    assert make_plan("STUDY.YAML").protocol.datasets == ["columbia", "mine"]


def test_exponents_are_numbers():
    assert make_plan("study.yaml").protocol.train.optimizer.lr == 0.03


def test_extends_merges_mappings_replaces_lists_and_removes_nulls():
    Path("sub").mkdir()
    Path("sub/child.yaml").write_text(
        "extends: ../study.yaml\n"
        "train: {optimizer: sgd, augment: [transpose]}\n"
        "stages: {main: null, other: {train_on: mine, test_on: mine}}\n"
    )
    ((key, config),) = get_training_configs("sub/child.yaml").items()
    assert key == ("tiny", "other")
    assert (config.epochs, config.optimizer.name, config.optimizer.lr) == (3, "sgd", 0.03)
    assert config.augment == ["transpose"]


def test_inherited_error_is_located_in_base_file():
    replace_in_file("study.yaml", "batch: 4", "batch: four")
    Path("child.yaml").write_text("extends: study.yaml\ntrain: {epochs: 1}\n")
    with pytest.raises(HarnessError, match=r"^study\.yaml:12:3"):
        make_plan("child.yaml")


def test_extends_cycle_is_rejected():
    Path("a.yaml").write_text("extends: b.yaml")
    Path("b.yaml").write_text("extends: a.yaml")
    with pytest.raises(HarnessError, match="cycle"):
        make_plan("a.yaml")


def test_local_protocol_shadows_and_extends_shipped_protocol():
    Path("protocols").mkdir()
    Path("protocols/demo.yaml").write_text("extends: demo\nsize: 48\n")
    plan = make_plan("demo")
    assert (plan.title, plan.protocol.size) == ("demo", 48)
    assert plan.protocol.datasets == ["generated"] and not plan.protocol.description


def test_training_config_precedence_is_protocol_stage_detector_override():
    replace_in_file(
        "study.yaml", "[tiny]", "[tiny, {name: tiny, label: own, train: {batch: 2, optimizer: {lr: 1e-4}}}]"
    )
    replace_in_file(
        "study.yaml", "[mine]}", "[mine]}\n  tune: {from: main, train_on: mine, train: {epochs: 7, batch: 8}}"
    )

    def get_settings(*overrides):
        return [
            (config.epochs, config.batch, config.optimizer.lr)
            for config in get_training_configs("study.yaml", overrides).values()
        ]

    assert get_settings() == [(3, 4, 0.03), (7, 8, 0.03), (3, 2, 1e-4), (7, 2, 1e-4)]
    assert get_settings("train.epochs=1", "train.batch=5") == [(1, 5, 0.03)] * 2 + [(1, 5, 1e-4)] * 2
    assert [epochs for epochs, _, _ in get_settings("stages.tune.train.epochs=9", "train.epochs=1")] == [
        1,
        9,
        1,
        9,
    ]
    assert [batch for _, batch, _ in get_settings("stages.tune.train.batch=3")] == [4, 3, 2, 3]
    assert [batch for _, batch, _ in get_settings("detectors.own.train.batch=6")] == [4, 8, 6, 6]


def test_changing_schedule_drops_only_inapplicable_keys():
    replace_in_file("study.yaml", "batch: 4", "schedule: {name: plateau, patience: 2, factor: 0.1}")
    for override in ("train.schedule=step", "train.schedule.name=step"):
        (config,) = get_training_configs("study.yaml", [override]).values()
        assert config.schedule.model_dump() == {"name": "step", "factor": 0.1, "every": 10}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=1", "--set train.epoch=1: train: unknown key 'epoch'; did you mean 'epochs'?"),
        ("train.epochs", "key=value"),
        ("detectors.tinny.label=x", "did you mean 'tiny'?"),
    ],
)
def test_invalid_override_is_reported(harness, override, message):
    assert message in harness("run", "study.yaml", "--set", override, status=2).stderr


def test_detector_option_selects_or_adds_rows():
    replace_in_file("study.yaml", "[tiny]", "[{name: tiny, label: A}, {name: tiny, label: B}, fcn]")

    def get_labels(*requested):
        return [spec.label for spec in make_plan("study.yaml", detectors=requested).specs]

    assert get_labels("tiny") == get_labels("detectors/tiny.py", "A") == ["A", "B"]
    assert get_labels("B", "hp_fcn") == ["B", "HP-FCN"]


@pytest.mark.parametrize("name", PROTOCOLS.list_entries())
def test_every_shipped_protocol_plans_without_data(harness, name):
    assert "Recipe" in harness("run", name, "--dry-run").stdout
    assert json.loads(harness("run", name, "--dry-run", "--json").stdout)["jobs"]
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", DATASETS.list_entries())
def test_every_shipped_card_gives_credit_terms_and_a_download(name):
    card = read_card(DATASETS.find_path(name))
    assert card.credit and card.terms and card.download.startswith(("https://", "http://"))


def test_listing_shows_local_and_shipped_detectors_without_running_them(harness):
    Path("detectors/my_net.py").write_text('"""Mine."""\nraise SystemExit(9)\n')
    rows = {row["name"]: row for row in json.loads(harness("list", "detectors", "--json").stdout)}
    assert (rows["my-net"]["summary"], rows["mpif-net"]["title"]) == ("Mine.", "MPIF-Net")


@pytest.mark.parametrize(
    "arguments", ["--help", "run --help", "list detectors", "list datasets", "list protocols"]
)
def test_help_and_lists_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "harness", *arguments.split()]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "click" in imported and "torch" not in imported


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("train.augment=[rot90]", "unknown value 'rot90'; choose from hflip, vflip, transpose, jpeg"),
        ("train.augment=[Rot90]", "unknown value 'Rot90'"),
        ("train.augment=[h_flip]", "unknown value 'h_flip'; did you mean 'hflip'"),
        ("train.augment=[color-jitter 0.2]", "unknown value 'color-jitter'"),
        ("train.augment=[jpeg 50-90 + rot90]", "unknown value 'rot90'"),
        ("train.augment=[hflip 0.5]", "'hflip' takes no level"),
        ("train.augment=[jpeg 75 + vflip]", "'vflip' takes no level and no '\\+'"),
        ("stages.main.attacks=[rot90]", "unknown value 'rot90'; choose from jpeg"),
        ("stages.main.attacks=[h264 23]", "unknown value 'h264'"),
        ("stages.main.attacks=[jpeg2000 50]", "unknown value 'jpeg2000'"),
        ("stages.main.attacks=[jpg90]", "unknown value 'jpg90'; did you mean 'jpeg'"),
        ("stages.main.attacks=[jpeg high]", "'jpeg high' is not an attack"),
    ],
)
def test_unknown_attack_or_augmentation_is_quoted_as_typed(project, setting, expected):
    with pytest.raises(HarnessError, match=expected):
        make_plan("study.yaml", overrides=[setting])
