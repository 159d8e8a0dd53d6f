"""Test the player and the report in headless Chromium, and notebook and TensorBoard output."""

import csv
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from synthetic import (
    SMALL_MODEL,
    make_falling_block,
    make_gas,
    make_heat_trajectory,
    make_untrained_simulator,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_devices import make_outflow_trajectory, make_two_sheets

import simgnn
from simgnn.cli import printing

MARKUP = (
    "</script><script>window.ran=1</script><!--<script><img src=x onerror='window.ran=1'>\"&amp;"
    "{{7*7}}{%x%}`${x}`$\\y$[/bold]:smile:"
)
FILE_NAME = MARKUP.replace("/", "")


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser, tmp_path):
    """Open page.html, and assert no script errors, network requests or injected script runs."""
    page, errors = browser.new_page(viewport={"width": 900, "height": 500}), []
    page.on("pageerror", errors.append)
    page.on(
        "request", lambda request: request.url.endswith("page.html") or errors.append(request.url)
    )

    def load_page():
        page.goto((tmp_path / "page.html").as_uri())
        # Chromium does not render an iframe outside the viewport.
        page.keyboard.press("End")
        page.frames[-1].wait_for_function("document.querySelector('output').value", polling=50)
        return page

    yield load_page
    assert not errors and not any(frame.evaluate("window.ran") for frame in page.frames)
    page.close()


def capture_canvases(page):
    screenshots = (canvas.screenshot() for canvas in page.locator("canvas").all())
    return [
        np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB"), int)
        for screenshot in screenshots
    ]


@pytest.mark.parametrize(
    "make_trajectory",
    [
        make_falling_block,
        lambda: make_falling_block(dim=3),
        make_outflow_trajectory,
        make_heat_trajectory,
        make_two_sheets,
    ],
)
def test_player_shows_truth_prediction_and_error_and_rotates_in_3d(
    make_trajectory, open_page, tmp_path
):
    data = make_trajectory()
    simgnn.render(
        make_untrained_simulator([data]).rollout(data, data.frames, 5), tmp_path / "page.html"
    )
    page = open_page()
    assert page.locator("figcaption").all_inner_texts() == ["Solver", "Learned", "Error"]
    initial_images = capture_canvases(page)
    assert (
        initial_images[0].std((0, 1)).min() > 1
        and abs(initial_images[0][:, :200] - initial_images[1][:, :200]).mean() < 1
    )
    page.locator("input").fill("18")
    later_images = capture_canvases(page)
    assert "frame 18" in page.locator("output").inner_text()
    assert all(
        (before != after).any() for before, after in zip(initial_images, later_images, strict=True)
    )
    page.mouse.move(150, 150), page.mouse.down(), page.mouse.move(230, 180), page.mouse.up()
    assert (capture_canvases(page)[0] != later_images[0]).any() == (data.dim == 3)
    page.get_by_text("Play").click()
    page.wait_for_function(f"document.querySelector('input').value >= {data.frames}")


def test_player_subsamples_each_panel_from_all_of_its_particles(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr("simgnn.viz.player._MAX_PARTICLE_COUNT", 400)
    position = np.indices((40, 30)).reshape(2, -1).T[None] / 40.0  # sorted by x
    rollout = simgnn.Trajectory(position, reference=simgnn.Trajectory(position[:, ::10]))
    simgnn.render(rollout, tmp_path / "page.html", color="type")
    truth_width, predicted_width = (
        np.ptp(np.nonzero(image[..., 2] > 220)[1]) for image in capture_canvases(open_page())
    )
    assert predicted_width == pytest.approx(truth_width, rel=0.15)


def test_player_draws_particle_at_its_position(open_page, tmp_path):
    position = np.array([[[0.25, 0.25]], [[0.75, 0.6]]])
    data = simgnn.Trajectory(position, bounds=np.array([[0, 1], [0, 1]]), walls=np.ones((2, 2)))
    simgnn.render(data, tmp_path / "page.html", color="type", particle_size=4)
    page = open_page()
    page.locator("input").fill("1")
    (image,) = capture_canvases(page)
    box_pixels, particle_pixels = (
        np.argwhere(mask) for mask in (image.sum(2) > 150, image[..., 2] > 220)
    )
    np.testing.assert_allclose(
        (particle_pixels.mean(0) - box_pixels.min(0)) / np.ptp(box_pixels, axis=0),
        [0.4, 0.75],
        atol=0.01,
    )


@pytest.mark.parametrize("color", ["type", MARKUP])
def test_player_escapes_markup_in_names(color, open_page, tmp_path):
    data = make_gas(extras=True)
    trajectory = replace(data, fields={MARKUP: data.fields["heat"]}).with_declared(
        type_names={0: MARKUP}
    )
    simgnn.render(trajectory.with_notes(MARKUP), tmp_path / "page.html", color=color)
    assert open_page().locator("footer").inner_text().count(MARKUP) == 2


@pytest.fixture(scope="module")
def markup_evaluation(tmp_path_factory):
    """Evaluate data with MARKUP in every name. Return the scores, the report and a rollout."""
    directory = tmp_path_factory.mktemp("markup")
    trajectories = [
        replace(
            data.with_declared(type_names={1: f"type {MARKUP}"}).with_notes(f"note {MARKUP}"),
            fields={MARKUP: data.fields["heat"]},
            parameters={MARKUP: data.parameters["label"]},
            totals={f"sum {MARKUP}": data.fields["heat"].sum(1) ** 2},
        )
        for data in (make_gas(seed, 8 if seed == 4 else 6, extras=True) for seed in range(6))
    ]
    data = {"train": trajectories[:2], "valid": trajectories[2], "test": trajectories[3:]}
    simulator = simgnn.train(data, directory / FILE_NAME, steps=10, settings=SMALL_MODEL)
    scores = simgnn.evaluate(simulator, data, report=directory / "report.html")
    return scores, directory / "report.html", simulator.rollout(trajectories[3])


def test_report_contains_charts_worst_trajectory_and_literal_names(
    markup_evaluation, open_page, tmp_path
):
    scores, report_path, _ = markup_evaluation
    shutil.copy(report_path, tmp_path / "page.html")
    page, worst = open_page(), max(scores["trajectories"], key=lambda row: row["mse_rollout"])
    text = page.locator("body").inner_text()
    assert (
        f"worst trajectory: {worst['name']}" in text and f"{scores['model']['mse20']:.2e}" in text
    )
    captions = page.locator("figcaption").all_inner_texts()
    assert {"Training loss", f"Field {MARKUP}, over all trajectories", "Kinetic energy"} < {
        *captions
    }
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 99)") == [True] * 7
    assert page.locator("h1").inner_text() == f"Evaluation of {FILE_NAME}"
    headers = {f"{prefix}{MARKUP}" for prefix in ("", "field ", "parameter ", "total sum ", "sum ")}
    assert headers <= {*page.locator("th").all_inner_texts()} and f"(type {MARKUP})" in text
    assert f"note {MARKUP}" in page.frames[-1].locator("footer").inner_text()
    assert page.locator("script").count() == 0


def test_notebook_and_terminal_show_literal_names(
    markup_evaluation, open_page, tmp_path, capsys, monkeypatch
):
    scores, _, rollout = markup_evaluation
    (tmp_path / "page.html").write_text(scores._repr_html_() + rollout._repr_html_())
    page = open_page()
    titles = page.locator("table.mathjax_ignore th:first-child").all_inner_texts()
    assert titles[1:] == [MARKUP, f"sum {MARKUP}"]
    assert f"note {MARKUP}" in page.frames[-1].locator("footer").inner_text()
    monkeypatch.setattr(printing._console, "width", 400)
    printing.print_scores(scores | {"pairs": {"\x1b[2J\udcff": scores["fields"][MARKUP]}})
    output = capsys.readouterr().out
    assert output.count(MARKUP) == 2 and r"\x1b[2J\udcff" in output


def test_trajectory_and_scores_have_html_repr(open_page, tmp_path, gas_file, gas_run):
    scores = simgnn.evaluate(simgnn.Simulator.load(gas_run), gas_file)
    (tmp_path / "page.html").write_text(scores._repr_html_() + make_gas()._repr_html_())
    page = open_page()
    assert f"{scores['baseline']['mse1']:.2e}" in page.locator("table").first.inner_text()
    assert capture_canvases(page.frames[-1])[0].std() > 5


def test_tensorboard_events_match_csv_log_after_extending_run(tmp_path, gas_file):
    for steps in (4, 8):
        simgnn.train(gas_file, tmp_path, steps=steps, settings=SMALL_MODEL)
        rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
        accumulator = EventAccumulator(str(tmp_path)).Reload()
        for name in ("loss", "valid_mse20"):
            logged = [(int(row["step"]), float(row[name])) for row in rows if row[name]]
            np.testing.assert_allclose(
                [(e.step, e.value) for e in accumulator.Scalars(name)], logged, 1e-6
            )
