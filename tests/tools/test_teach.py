"""Painting from code, and in real JupyterLab in headless Chromium."""

import inspect
import re
import runpy
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect

import csslib
from csslib.architectures.pretrained import create_timm_model
from csslib.data.dataset import IGNORE
from csslib.errors import UserError
from csslib.model.build import DINOV2_S
from csslib.tools.teach.session import PaintingSession
from csslib.viz.colors import get_class_color

BROWSER_TESTS = runpy.run_path(str(Path(__file__).parents[1] / "test_browser.py"))
lab = BROWSER_TESTS["lab"]
MARKUP_NAME = '<img src=x onerror="document.title=1">, $a$'
PATCH, ELSEWHERE = [(30, 24), (50, 40)], [(8, 56), (88, 56)]


@pytest.fixture(scope="module")
def run(tiny_for, tmp_path_factory):
    return csslib.train(**tiny_for("ridge", task=None, size=64), out=tmp_path_factory.mktemp("ridge") / "run")


@pytest.fixture
def images(tmp_path):
    """Three gray images, 96×64, each with a patch of magenta."""
    (tmp_path / "images").mkdir()
    for index, name in enumerate("abc"):
        image = np.random.default_rng(index).integers(100, 130, (64, 96, 3), np.uint8)
        image[14:48, 20 + index : 60 + index] = (255, 0, 255)
        Image.fromarray(image).save(tmp_path / "images" / f"{name}.png")
    return tmp_path / "images"


def read_strokes(painting):
    """Each painted image's pixels by class name, as the data set reader finds them."""
    dataset = csslib.check(painting.folder.path).dataset
    names = dataset.classes | {IGNORE: None}
    return {sample.name: np.vectorize(names.get, [object])(sample.mask()) for sample in (*dataset.train, *dataset.val)}


@pytest.mark.slow
def test_save_works_with_cached_weights_and_no_network(images, monkeypatch):
    create_timm_model(DINOV2_S, pretrained=True)  # fills the cache
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a request was made"))
    painter = csslib.teach(images)
    painter.paint("a", "patch", PATCH, 8)
    painter.paint("a", "background", ELSEWHERE, 8)
    mask = painter.save().model().predict(images / "b.png")
    assert (mask[30, 40], mask[58, 80]) == (1, 0)


def test_strokes_are_a_labeled_data_set_at_once_and_the_images_are_unchanged(images, run, snapshot):
    before, painting = snapshot(images), PaintingSession(images, run)
    assert not painting.out.exists()
    painting.paint("a", MARKUP_NAME, PATCH, 8)
    painting.paint("a", "Background", ELSEWHERE, 4)
    painting.paint("b", " DISC", [(10, 10)], 6)
    painting.paint("a", None, [(40, 20), (40, 44)], 4)
    masks = read_strokes(painting)
    assert [masks["a"][y, x] for x, y in ((30, 24), (40, 32), (48, 56), (90, 5))] == [
        MARKUP_NAME,
        None,
        "background",
        None,
    ]
    assert set(masks["b"].ravel()) == {"disc", None} and masks.keys() == {"a", "b"} and snapshot(images) == before
    assert PaintingSession(images, run).classes() == painting.known | {MARKUP_NAME: 5}


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(["x", "y", "background", None]), st.integers(-9, 40))))
def test_undo_reverts_every_stroke(tmp_path_factory, strokes):
    images = tmp_path_factory.mktemp("images")
    for name in "ab":
        Image.new("RGB", (32, 24)).save(images / f"{name}.png")
    painting, states = PaintingSession(images, out=tmp_path_factory.mktemp("out")), []

    def read_masks():
        return [painting.mask(name).tolist() for name in "ab"]

    for stem, name, x in strokes[:6]:
        before = read_masks()
        painting.paint(stem, name, [(x, 0), (16, 12)], 7)
        states += [before] * (read_masks() != before)
    for earlier in reversed(states):
        assert painting.undo() and read_masks() == earlier
    assert painting.undo() is None and not list(painting.out.rglob("*.png"))


def test_redo_rename_and_delete_keep_each_stroke_s_class(images, run):
    painting = PaintingSession(images, run)
    painting.paint("a", "pach", PATCH, 8)
    painting.paint("b", "pach", PATCH, 8)
    painting.paint("a", "background", ELSEWHERE, 4)
    painting.paint("b", None, PATCH, 4)
    assert painting.undo() == "b" and painting.rename_class("pach", " patch") == "patch"
    expected = read_strokes(painting)
    painting.delete_class("patch")
    assert painting.list_painted_stems() == ["a"] and "patch" not in painting.classes() and not painting.redo()
    painting.add_class("other")  # takes the deleted class's id
    painting.undo()
    np.testing.assert_equal(read_strokes(painting), expected)
    assert painting.redo() == "a" and painting.list_painted_stems() == ["a"]
    for names, message in ((("disc", "x"), "csslib.edit"), (("other", "Disc"), "already"), (("othr", "x"), "other")):
        with pytest.raises(UserError, match=message):
            painting.rename_class(*names)


@pytest.mark.parametrize(("run_name", "tile"), [("run", "auto"), ("run", 40), ("trained", 40), ("trained", False)])
def test_the_preview_equals_the_saved_run_and_its_exported_masks(images, run_name, tile, request):
    painter = csslib.teach(images, request.getfixturevalue(run_name), tile=tile)
    painter.paint("a", "patch", PATCH, 12)
    painter.paint("a", "background", ELSEWHERE, 6)
    painter.paint("c", "disc", [(70, 8), (90, 8)], 6)
    preview = painter.predictions.compute_scores("b", (96, 64))[0].argmax(0).numpy()
    visible = painter.predictions.compute_scores("b", (30, 20), (40, 50, 20, 30))[0].argmax(0).numpy()
    model = csslib.load(painter.save(precision="float32"), precision="float32")
    mask = model.predict(images / "b.png")
    assert model.is_tiled == (tile == 40) and mask[32, 40] == 5 != mask[58, 80]
    assert (np.array(model.outputs.ids)[preview] == mask).mean() > 0.999 and np.array_equal(
        visible, preview[40:60, 50:80]
    )
    first, second = painter.export_masks(), painter.export_masks()
    assert (first.name, second.name) == ("predictions", "predictions-2") and len(list(first.glob("*.png"))) == 3
    assert np.array_equal(
        Image.open(first / "b.png"), csslib.load(painter.painting.out / "run").predict(images / "b.png")
    )


def test_a_star_model_is_refused_with_advice_that_works(images, tiny_for, tmp_path):
    star = csslib.train(**tiny_for("star"), out=tmp_path / "star")
    with pytest.raises(
        UserError, match="`run` left out, then give the `strokes` directory and this run to csslib.extend"
    ):
        csslib.teach(images, star)
    painter = csslib.teach(images)
    painter.paint("a", "patch", PATCH, 12)
    painter.paint("a", "background", ELSEWHERE, 6)
    model = csslib.extend(star, painter.painting.folder.path, tmp_path / "extended").model()
    assert model.classes[5] == "patch" and model.predict(images / "b.png")[32, 40] == 5


def test_two_widgets_on_one_directory_lose_nothing(images):
    first, second = PaintingSession(images), PaintingSession(images)
    first.paint("a", "patch", PATCH, 8)
    second.paint("a", "other", ELSEWHERE, 4)
    first.paint("a", "third", [(80, 10)], 4)
    first.undo()
    (images / "a.png").unlink()  # the copy is used in its place
    assert set(read_strokes(PaintingSession(images))["a"].ravel()) == {"patch", "other", None} and PaintingSession(
        images
    ).list_painted_stems() == ["a"]


def test_an_image_with_exif_orientation_is_painted_as_displayed(images):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(images / "a.png").save(images / "rotated.jpg", exif=exif)
    painting = PaintingSession(images)
    painting.paint("rotated", "patch", [(5, 90)], 4)
    assert read_strokes(painting)["rotated"].shape == (96, 64) and read_strokes(painting)["rotated"][90, 5] == "patch"


def test_saving_gives_what_extend_does_and_keeps_another_model_s_save(images, run, tmp_path):
    painter = csslib.teach(images, run)
    before = painter.picture("b")
    painter.paint("a", "patch", PATCH, 12)
    painter.paint("a", "background", ELSEWHERE, 6)
    painter.paint("c", "a typo", PATCH, 6)
    painter.undo()
    assert painter.picture("b") != before
    saved, plain = painter.save(), csslib.extend(run, painter.painting.folder.path, tmp_path / "plain")
    assert csslib.load(saved).classes == csslib.load(run).classes | {5: "patch"}
    mask = csslib.load(saved).predict(images / "b.png")
    assert np.array_equal(mask, csslib.load(plain).predict(images / "b.png")) and mask[32, 40] == 5 != mask[58, 80]
    painter.paint("b", "patch", PATCH, 12)
    assert painter.save().path == saved.path
    other = csslib.edit(run, rename={"disc": "ring"}, out=tmp_path / "other")
    assert csslib.teach(images, other).save().path.name == "run-2"


def test_with_no_run_it_starts_a_model(images):
    painting = PaintingSession(images)
    with pytest.raises(UserError, match="Paint a class"):
        painting.save()
    painting.paint("a", "patch", PATCH, 12)
    with pytest.raises(UserError, match="Paint some background"):
        painting.save()
    painting.paint("a", "background", ELSEWHERE, 8)
    painting.paint("a", "background", [(80, 5), (80, 60)], 8)
    model = csslib.load(painting.save(backbone="tiny", pretrained=False, size=64))
    assert model.classes == {0: "background", 1: "patch"} and model.predict(images / "b.png")[32, 40] == 1


def test_it_never_writes_into_a_directory_with_other_files(images, run, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    for out, message in (("images/out", "outside"), (run.path, "outside"), (".", "outside"), ("mine", "other files")):
        with pytest.raises(UserError, match=message):
            PaintingSession(images, run, tmp_path / out)
    PaintingSession(images).paint("a", "patch", PATCH, 8)
    shutil.copyfile(images / "b.png", images / "a.png")
    with pytest.raises(UserError, match="different image named a"):
        PaintingSession(images)


@pytest.mark.parametrize(
    ("stroke", "message"),
    [
        (("aa", "patch", PATCH, 8), "Did you mean 'a'"),
        (("a", " ", PATCH, 8), "needs a name"),
        (("a", "Unpainted", PATCH, 8), "another name"),
        (("a", "patch", [], 8), "list of points"),
        (("a", "patch", [(1, float("nan"))], 8), "list of points"),
        (("a", "patch", PATCH, 0), "list of points"),
    ],
)
def test_an_invalid_stroke_is_rejected(images, stroke, message):
    with pytest.raises(UserError, match=message):
        PaintingSession(images).paint(*stroke)
    assert not PaintingSession(images).out.exists()


@pytest.mark.slow
def test_only_the_widget_needs_jupyter():
    code = "import sys, csslib; csslib.teach; sys.exit('IPython' in sys.modules or 'anywidget' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_update_is_a_reply_to_a_message(images, run):
    """Colab drops updates from background threads."""
    painter = csslib.teach(images, run)
    threads = set()
    painter.observe(lambda _: threads.add(threading.current_thread()))
    painter._handle_message(painter, {"action": "show", "id": "1"}, [])
    step = 0
    while step != painter.job_step:
        step = painter.job_step
        painter._handle_message(painter, {"action": "continue", "step": step}, [])
    assert painter.overlay["url"] and [bool(thumbnail["url"]) for thumbnail in painter.thumbnails] == [True] * 3
    assert threads == {threading.current_thread()}


def draw_zoomed_stroke(page, widget, painting, mask):
    """Zoom and pan to the image's top right quarter, click its center with the keys' brush, and undo that."""
    canvas = widget.locator("canvas")
    box = canvas.bounding_box()
    center = (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.move(*center)
    for _ in range(2):
        page.mouse.wheel(0, -100)  # each zooms by √2
    expect(widget.locator(".stage > img").first).to_have_css("width", re.compile(rf"^{int(2 * box['width'])}"))
    page.mouse.down(button="right")
    page.mouse.move(box["x"] + 1, box["y"] + box["height"] - 1, steps=3)
    page.mouse.up(button="right")
    expect(widget.locator(".detail")).to_be_visible()
    for key in "2[":
        page.keyboard.press(key)
    expect(widget.locator(".classes [aria-pressed=true]")).to_have_text("disc")
    page.mouse.click(*center)
    wait_until(page, lambda: "disc" in read_strokes(painting)["a"])
    rows, columns = np.nonzero(read_strokes(painting)["a"] == "disc")
    assert (columns.mean(), rows.mean()) == pytest.approx((72, 16), abs=1)
    assert np.ptp(columns) + 1 == pytest.approx(56 * 48 / box["width"], abs=1.5)  # 56 screen pixels
    for keys, is_painted in (("Control+z", False), ("Control+Shift+z", True), ("Control+z", False)):
        page.keyboard.press(keys)
        wait_until(page, lambda expected=is_painted: (1 in painting.mask("a")) == expected)
    assert np.array_equal(read_strokes(painting)["a"], mask)
    for key in "0]":
        page.keyboard.press(key)


def wait_until(page, condition):
    deadline = time.monotonic() + BROWSER_TESTS["TIMEOUT_SECONDS"]
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(100)


@pytest.mark.slow
def test_strokes_in_a_browser_are_stored_or_reported_as_unsaved(lab, images, run, tmp_path):
    (images / "d.png").write_text("not an image")
    release_file = tmp_path / "release"
    code = f"""
        import os, time, csslib
        painter = csslib.teach({str(images)!r}, {str(run.path)!r})
        def save_when_released(*arguments, save=painter.painting.save):
            while not os.path.exists({str(release_file)!r}):
                time.sleep(0.05)
            return save(*arguments)
        painter.painting.save = save_when_released
        painter
    """
    cells = [nbformat.v4.new_code_cell(inspect.cleandoc(code))]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "notebooks" / "paint.ipynb")
    painting = PaintingSession(images, run)
    hosts = set()
    page = lab.page
    page.set_viewport_size({"width": 1400, "height": 1100})
    page.on("request", lambda request: hosts.add(request.url.startswith("http") and request.url.split("/")[2]))
    lab.open_notebook("paint.ipynb")
    lab.execute_command("notebook:run-all-cells")
    widget = page.locator(".csslib-teach")
    status = widget.locator(".status")

    def click_button(name):
        widget.get_by_role("button", name=name, exact=True).click()

    def draw_stroke(points, expected_status="are stored in images-taught"):
        box = widget.locator("canvas").bounding_box()
        for index, (x, y) in enumerate(points):
            page.mouse.move(box["x"] + x * box["width"] / 96, box["y"] + y * box["height"] / 64, steps=3)
            if not index:
                page.mouse.down()
        page.mouse.up()
        expect(status).to_contain_text(expected_status)

    def wait_for_patch(is_predicted):
        page.wait_for_function(
            """([color, isPredicted]) => {
                const context = new OffscreenCanvas(96, 64).getContext("2d");
                const layer = document.querySelector(".overlay");
                context.drawImage(layer, 0, 0, 96, 64);
                const pixel = context.getImageData(40, 32, 1, 1).data;
                const matches = color.every((value, channel) => Math.abs(pixel[channel] - value) < 5);
                return !layer.hidden && layer.complete && matches === isPredicted;
            }""",
            arg=[list(get_class_color(5)), is_predicted],
        )

    expect(widget.locator(".thumbnails img")).to_have_count(3)
    wait_for_patch(False)
    thumbnail = widget.locator(".thumbnails img").nth(1)
    thumbnail_before = thumbnail.get_attribute("src")
    widget.get_by_placeholder("a new class").press_sequentially(MARKUP_NAME)
    click_button("Add")
    expect(widget.locator(".classes [aria-pressed=true]")).to_have_text(MARKUP_NAME)
    widget.get_by_label("Brush size").fill("70")
    draw_stroke(PATCH)
    click_button("background")
    draw_stroke(ELSEWHERE)
    wait_for_patch(True)
    expect(thumbnail).not_to_have_attribute("src", thumbnail_before)
    mask = read_strokes(painting)["a"]
    assert [mask[y, x] for x, y in (*PATCH, *ELSEWHERE, (90, 5))] == [*[MARKUP_NAME] * 2, *["background"] * 2, None]

    draw_zoomed_stroke(page, widget, painting, mask)
    click_button("Eraser")
    draw_stroke(ELSEWHERE)
    assert "background" not in read_strokes(painting)["a"]
    click_button("Undo")
    click_button("Next")
    expect(widget.locator(".title")).to_have_text("b (2 of 4)")
    wait_for_patch(True)
    assert np.array_equal(read_strokes(painting)["a"], mask)
    click_button("Most uncertain")
    expect(widget.locator(".title")).to_have_text("c (3 of 4)")
    click_button("Next")
    expect(widget.locator(".error")).to_contain_text("d.png")
    widget.get_by_placeholder("go to an image").fill("c")
    page.keyboard.press("Enter")
    expect(widget.locator(".title")).to_have_text("c (3 of 4)")

    click_button("background")
    click_button("Save the model")
    expect(status).to_contain_text("Training")
    draw_stroke(ELSEWHERE, "will be stored")
    release_file.touch()
    expect(status).to_contain_text("Save again")
    assert read_strokes(painting)["c"][56, 48] == "background"
    click_button("Save the model")
    expect(status).to_contain_text("Saved the model")
    assert csslib.load(painting.out / "run").classes[5] == MARKUP_NAME
    expect(widget.locator(".notice")).to_be_hidden()

    page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    draw_stroke(PATCH, "")
    expect(widget.locator(".notice")).to_contain_text("lost its kernel")
    expect(status).to_be_empty()
    assert not widget.locator(".classes img").count() and len(hosts - {False}) == 1
