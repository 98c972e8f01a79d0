import subprocess
import sys
from pathlib import Path

import pytest

import harness
from tests.support import add_detector, get_score_row


def test_run_returns_command_scores_as_dataframe(run):
    record = run("--set", "train.epochs=1", "--seeds", "0,1").record
    frame = harness.run(Path("study.yaml"), overrides={"train.epochs": 1}, seeds=range(2), device="cpu")
    assert frame["value"].tolist() == [row["value"] for row in record["scores"]]
    (row,) = frame.query("detector == 'tiny' and metric == 'auc'").itertuples()
    assert [row.low, row.high] == get_score_row(record, "tiny", "auc", threshold=None)["interval"]
    assert list(Path("leaderboards").glob("study*.md")) == [Path(frame.attrs["page"])]


def test_failed_job_raises_after_page_is_written(project):
    add_detector("broken", "1 / 0")
    with pytest.raises(harness.HarnessError, match="broken, main, seed 0: ZeroDivisionError"):
        harness.run("study.yaml", detectors="broken", device="cpu")
    assert Path("leaderboards/study.md").exists()


def test_import_is_lazy_and_modules_do_not_shadow_exports():
    program = (
        "import sys, harness; assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)\n"
        "import pkgutil; modules = {module.name for module in pkgutil.iter_modules(harness.__path__)}\n"
        "assert not modules & set(harness.__all__)\n"
        "assert all(callable(getattr(harness, name)) for name in harness.__all__)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
