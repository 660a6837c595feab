import csv
import json
import os
import shutil

import pytest

from lowrank_core.metrics import append_metrics, read_metrics, start_metrics
from lowrank_tools.cli import main

NAME = "=1+1 <img src=x onerror=alert(1)> $x^$ 実験"
LAYER = "@SUM(A1)<script>document.title='owned'</script>"


@pytest.fixture
def runs(tmp_path):
    """One run that is cut off mid-line and holds NaN, and one that has only begun."""
    facts = {"optimizer": "lowrank", "steps": 109, "ranks": {LAYER: 4}, "settings": {"local_steps": 10, "site": LAYER}}
    start_metrics(path := tmp_path / NAME / "metrics.jsonl", 0, facts)
    for step in range(1, 5):
        row = {
            "step": step,
            "seconds": step / 2,
            "loss": 5 - step / 4,
            "bytes_sent": 10 * step,
            "dense_bytes": 300 * step,
        }
        row |= {"run_step": step + 100, "bits": 0.2, "link_mbits": 950, "link_headroom": 3.5}
        news = {1: {"site_names": ["paris"]}, 2: {"site_names": ["paris", LAYER], "budgets": {0: 1, 102: 0.2}}}
        row |= news.get(step, {"site_names": [LAYER]})
        append_metrics(
            path, row | {"bytes_cores": 4 * step, "skipped_steps": 1, "captured": {LAYER: 0.05, "good": 0.8}}
        )
        if step == 3:
            start_metrics(path, 3, facts)
    with path.open("a") as file:
        file.write(
            json.dumps(row | {"step": 5, "run_step": 105, "loss": float("nan"), "bytes_cores": 20})
            + '\n{"step": 6, "lo'
        )
    start_metrics(tmp_path / "begun/metrics.jsonl", 0, {"optimizer": "adamw"})
    return [str(path.parent), str(tmp_path / "begun")]


def test_a_resume_replaces_the_steps_after_its_checkpoint(runs, tmp_path):
    start_metrics(path := tmp_path / NAME / "metrics.jsonl", 2, {})
    append_metrics(path, {"step": 3, "loss": float("inf")})
    assert [(row["step"], row["loss"]) for row in read_metrics(path).rows] == [(1, 4.75), (2, 4.5), (3, None)]


def test_version_1_opens_and_a_newer_one_is_refused(tmp_path, capsys):
    (path := tmp_path / "metrics.jsonl").write_text('{"format_version": 1, "start": 0}\n{"step": 10, "loss": 4.5}\n')
    assert read_metrics(path).rows == [{"step": 10, "loss": 4.5}]
    path.write_text('{"format_version": 2, "start": 0}\n')
    assert main(["report", str(path)]) == 2 and "newer lowrank" in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "delimiter", "loss"), [([], ",", "4.75"), (["--decimal-comma"], ";", "4,75")])
def test_the_csv_has_numbers_and_no_formulas(runs, tmp_path, flags, delimiter, loss):
    assert main(["report", *runs, "--output", str(tmp_path / "r.html"), "--csv", str(tmp_path / "r.csv"), *flags]) == 0
    assert (tmp_path / "r.csv").read_bytes().startswith(b"\xef\xbb\xbfrun")
    rows, layers = (
        list(csv.DictReader((tmp_path / name).read_text("utf-8-sig").splitlines(), delimiter=delimiter))
        for name in ("r.csv", "r-layers.csv")
    )
    assert (rows[0]["run"], rows[0]["loss"], rows[4]["loss"], len(rows)) == (f"'{NAME}", loss, "", 5)
    assert layers[0]["layer"] == f"'{LAYER}"


@pytest.mark.slow
def test_the_page_in_a_browser(runs, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not (browser and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    page = tmp_path / "r.html"
    assert main(["report", *runs, "--output", str(page)]) == 0
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    flags = "headless disable-gpu disable-quic no-first-run disable-sync"
    flags += " disable-background-networking disable-component-update"
    for flag in flags.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.get(page.as_uri())
        shown = driver.find_element("tag name", "body").text
        assert driver.title == "lowrank report" and NAME in shown
        assert f"{LAYER} captures only 5% of its gradient at rank 4" in shown and "good captures" not in shown
        assert "30.0×" in shown and "105 of 109" in shown and "left out: 1" in shown and "None" not in shown
        for fact in ('"local_steps": 10', "950 Mbit/s", "3.5×", "Step 103: Resumed", '"bits": {"0": 1, "102": 0.2}'):
            assert fact in shown
        assert f"Step 102: {LAYER} came" in shown and "Step 103: paris went" in shown
        assert "Gradient norm" not in shown and "Waiting for" not in shown  # The runs have neither.
        assert driver.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True] * 9
        phone = {"width": 360, "height": 800, "deviceScaleFactor": 1, "mobile": True}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        assert driver.execute_script("return document.documentElement.scrollWidth") == 360
        assert (
            driver.execute_script("return document.scripts.length + performance.getEntriesByType('resource').length")
            == 0
        )
