"""The gallery of predictions."""

import base64
import io
import re

import pytest
from PIL import Image

from ieam_jax.predictor import Prediction
from ieam_jax.tools.report import gallery


def create_prediction(label, probability, scores=(2, 1), path=None, attributes=(), **flags):
    top = list(zip([label, "other"], scores, strict=False))
    return Prediction(path and str(path), top, list(attributes), probability, **flags)


@pytest.fixture
def render(tmp_path):
    def render_gallery(*predictions):
        gallery.write_gallery(iter(predictions), tmp_path / "gallery.html", decoding_version=2)
        return (tmp_path / "gallery.html").read_text(encoding="utf-8")

    return render_gallery


def list_labels(page):
    return re.findall(r"<b>(.*?)</b>", page)


def test_least_probable_comes_first_and_margin_breaks_ties(render):
    page = render(
        create_prediction("d", 1.0, (9, 1)),
        create_prediction("b", 0.8, (9, 0)),
        create_prediction("c", 1.0, (20, 15)),
        create_prediction("a", 0.4, (9, 0)),
    )
    assert re.findall(r"<b>(.)</b>\s+(.*?%)", page) == [
        ("a", "40%"),
        ("b", "80%"),
        ("c", "over 99%"),
        ("d", "over 99%"),
    ]


def test_model_without_probabilities_is_ordered_by_margin(render):
    page = render(create_prediction("b", None, (3, 1)), create_prediction("a", None, (9, 8)))
    assert list_labels(page) == ["a", "b"]
    assert "gives no probabilities" in page


def test_truncated_gallery_counts_all_images(render, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_IMAGES", 2)
    page = render(
        *(create_prediction("cat", 0.9, is_unknown=x) for x in (True, False, False)),
        create_prediction("dog", 0.5, is_unknown=True),
        create_prediction("cat", 0.6, is_unknown=False),
    )
    assert list_labels(page) == ["dog", "cat"]
    assert "leaves out 3 images" in page
    assert "2 images in all, and 1 on this page" in page
    assert re.findall(r'<td>(\w+)<td class="number">(\d+)', page) == [("cat", "4"), ("dog", "1")]


def test_rejected_image_has_no_label_or_probability(render):
    page = render(create_prediction("cat", 0.77, is_unknown=True, is_rejected=True))
    assert "Nearest: cat" in page
    assert not list_labels(page)
    assert "77%" not in page


def test_thumbnail_keeps_aspect_ratio_and_missing_file_has_none(render, tmp_path):
    Image.new("RGB", (600, 300)).save(tmp_path / "wide.png")
    page = render(*(create_prediction("a", 1, path=tmp_path / x) for x in ("wide.png", "gone.png")))
    (encoded,) = re.findall(r'src="data:image/jpeg;base64,(.*?)"', page)
    assert Image.open(io.BytesIO(base64.b64decode(encoded))).size == (200, 100)
    assert page.count("no preview") == 1


def test_user_text_is_escaped(render, tmp_path):
    Image.new("RGB", (8, 8)).save(path := tmp_path / '"><x-path>.png')
    page = render(create_prediction("<x-label>", 0.5, path=path, attributes=["<x-attribute>"]))
    assert "<x-" not in page
    assert all(f"&lt;x-{name}&gt;" in page for name in ("label", "path", "attribute"))


def test_only_a_gallery_is_recognized(render, tmp_path):
    assert "Predictions for 0 images" in render()
    assert gallery.is_gallery(tmp_path / "gallery.html")
    (tmp_path / "other.html").write_text("<!doctype html><title>ieam-jax gallery</title>")
    assert not gallery.is_gallery(tmp_path / "other.html")
