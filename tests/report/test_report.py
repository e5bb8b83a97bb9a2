"""Pages are opened in Chromium."""

import re
import shutil

import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.diagnose.command import main
from tests import support as s

ODD = '_<img src=x onerror="document.title=1">$\\x$&'
TRAIN = s.classes(48)
OPTIONS = {"epochs": 8, "batch_size": 16, "valid": s.classes(32, seed=1), "progress": False}


def build(key=None, limit=2.0, lr=0.3):
    objective = jt.Objective(jt.losses.cross_entropy())
    objective = objective.add(ODD, jt.penalties.l2(), jt.mu.target(limit))
    return jt.Trainer(s.linear(), objective, optax.sgd(lr))


@pytest.fixture(scope="module")
def opened():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def open_page(path):
            page, troubles, requests = browser.new_page(), [], []
            page.on("console", lambda message: troubles.append(message.text))
            page.on("request", lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            assert (troubles, requests, page.title()) == ([], [path.as_uri()], "jaxtrain report")
            assert page.locator("img, script").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert all(
                svg.bounding_box()["height"] > 100 for svg in page.locator("figure > svg").all()
            )
            return page

        yield open_page
        browser.close()


def first_table(page):
    table = page.locator("table").first
    rows = [row.locator("td").all_inner_texts() for row in table.locator("tbody tr").all()]
    return dict(zip(table.locator("th").all_inner_texts(), zip(*rows, strict=True), strict=True))


def test_a_result(opened, tmp_path):
    stop = jt.EarlyStopping(patience=1, min_delta=9)
    result = s.fit(build(limit=99.0), TRAIN, stop=stop, gradients=2, **OPTIONS)
    page = opened(result.report(tmp_path / "new" / "run.html"))
    assert page.locator("figcaption").all_inner_texts() == [
        "task",
        ODD,
        f"mu of {ODD}",
        "share of the weighted gradients",
        "cosine with the task's gradient",
        "training steps a second",
    ]
    summary = first_table(page)
    assert summary["ending"] == ("stopped early, by valid/task",)
    assert summary["best epoch"] == ("1",)
    assert summary["valid/task"] == (f"{result.history['valid/task'][0]:.4g}",)
    term = page.locator("figure").nth(1)
    assert (term.locator("#level").count(), term.locator("#best").count()) == (1, 2)
    assert all(
        text in page.locator("table").last.inner_text() for text in ("[0, 0]", np.__version__)
    )

    page.set_content(result._repr_html_())
    assert page.locator("img").count() == 0
    assert f"train/{ODD}" in page.locator("th").all_inner_texts()


def test_the_command_on_a_running_and_a_finished_run(opened, tmp_path):
    done, going, output = tmp_path / "<b>done", tmp_path / "going", tmp_path / "both.html"
    s.fit(build(), TRAIN, run_dir=done, **OPTIONS)

    def report(event):
        if event.epoch == 5:
            main(["report", str(done), str(going), "-o", str(output)])

    options = OPTIONS | {"callbacks": [jt.Callback(on_epoch_end=report)], "checkpoint_every": 6}
    s.fit(build(limit=1.0), TRAIN, run_dir=going, **options)
    page = opened(output)
    table = first_table(page)
    assert (table["run"], table["epochs"]) == (("<b>done", "going"), ("8", "5"))
    assert table["ending"] == ("finished its epochs", "still running, or killed")
    assert page.locator("#front").count() == 1


def test_a_study_in_hand_and_on_disk(opened, tmp_path):
    over = [{"limit": 0.5, "lr": 0.3}, {"limit": 9, "lr": 0.3}, {"limit": 1, "lr": 1e30}]
    with pytest.warns(jt.TrainingWarning, match="diverged"):
        study = jt.sweep(build, TRAIN, over=over, seeds=2, key=s.KEY, run_dir=tmp_path, **OPTIONS)
    main(["report", str(tmp_path), "--output", str(tmp_path / "disk.html")])
    pages = [opened(path) for path in (study.report(tmp_path / "a.html"), tmp_path / "disk.html")]
    assert first_table(pages[0]) == first_table(pages[1])
    for page in pages:
        assert first_table(page)["failed"] == ("0", "0", "2")
        assert page.locator("#front").count() == 1
        assert page.get_by_text("diverged. At step").count() == 2
    pages[0].set_content(study._repr_html_())
    assert first_table(pages[0]) == first_table(pages[1])


def test_the_command_finds_the_runs_in_a_folder(tmp_path, capsys):
    runs, page = tmp_path / "runs", tmp_path / "all.html"
    for name in ("first", "wide/second"):
        shutil.copytree(s.ROOT / "tests" / "released" / "format2", runs / name)
    for name in ("grid/a", "grid/b"):
        shutil.copytree(s.ROOT / "tests" / "study" / "format1", runs / name)
    main(["report", str(runs), str(runs / "first"), "-o", str(page)])
    assert all(text in page.read_text() for text in ("<h1>2 runs", "<td>first", "<td>second"))
    assert capsys.readouterr().err.count("is a study, and is left out") == 2
    with pytest.raises(SystemExit, match="1"):
        main(["report", str(runs / "grid"), "-o", str(page)])
    assert "name only one of these" in capsys.readouterr().err
    with pytest.raises(jt.RunDirectoryError, match=r"runs inside it, such as .*first"):
        jt.load(runs)


def test_an_empty_run_and_refusals(tmp_path, capsys):
    result = s.fit(s.regressor(), s.amounts(), epochs=0)
    assert "finished its epochs" in result.report(tmp_path / "empty.html").read_text()
    with pytest.raises(ValueError, match=r"End its name with \.html"):
        result.report(tmp_path / "history.jsonl")
    with pytest.raises(SystemExit, match="1"):
        main(["report", str(tmp_path / "nowhere")])
    assert "holds no run" in capsys.readouterr().err


def test_a_failed_run_says_why(opened, tmp_path):
    with pytest.raises(jt.NonFiniteError) as caught:
        s.fit(build(lr=1e30), TRAIN, run_dir=tmp_path, **OPTIONS)
    main(["report", str(tmp_path), "-o", str(tmp_path / "disk.html")])
    for path in (tmp_path / "disk.html", caught.value.result.report(tmp_path / "a.html")):
        assert first_table(opened(path))["ending"] == (f"failed: {caught.value}",)


def test_a_notebook_shows_the_last_epochs_and_the_best_with_names_as_text():
    trainer = s.towards_ten(optax.sgd(0.25)).replace(metrics={ODD: lambda ctx: ctx.output})
    stop, valid = jt.EarlyStopping(patience=None), s.ONE_ROW | {"y": [5.0]}
    page = s.fit(trainer, s.ONE_ROW, valid=valid, stop=stop, epochs=40)._repr_html_()
    epochs = re.findall(r"<tr><td[^>]*>(\d+)</td>", page.rpartition("<table")[2])
    assert (epochs[0], epochs[-1], "2" in epochs) == ("1", "40", False)
    assert "&lt;img" in page
    assert "<img" not in page
