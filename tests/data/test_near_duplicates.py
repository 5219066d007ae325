import io

import numpy as np
import pytest
from PIL import Image

from ieam_jax.data.image_sources import ImageList
from ieam_jax.data.near_duplicates import find_near_duplicates, group_pairs
from ieam_jax.data.thumbnails import group_images
from ieam_jax.utils import neighbors
from ieam_jax.utils.vectors import l2_normalize
from tests.helpers import draw_clusters


def test_neighbors_match_a_full_sort():
    vectors = l2_normalize(np.random.default_rng(0).normal(size=(1500, 8)))
    expected = np.argsort(-vectors @ vectors.T, axis=1)[:, 1:4]
    assert np.mean(neighbors.find_neighbors(vectors, 3)[0] == expected) > 0.999


@pytest.mark.parametrize("max_exact_count", [10_000, 100])
def test_copies_are_found_and_nothing_else(monkeypatch, max_exact_count):
    monkeypatch.setattr(neighbors, "_MAX_EXACT_COUNT", max_exact_count)
    features, labels = draw_clusters([200] * 6, width=128)
    copied = np.arange(0, 1200, 30)
    copies = features[copied] + np.random.default_rng(0).normal(0, 0.1, (40, 128))
    pairs = find_near_duplicates(np.vstack([features, copies]), np.append(labels, labels[copied]))
    assert pairs.tolist() == np.column_stack([copied, 1200 + np.arange(40)]).tolist()


def test_groups_join_chains_and_earlier_groups_within_a_class():
    pairs, labels = np.array([[0, 1], [1, 2], [2, 5]]), np.array([0, 0, 0, 0, 0, 1])
    assert group_pairs(pairs, labels).tolist() == [0, 0, 0, 1, 2, 3]
    assert group_pairs(pairs, labels, np.array([0, 1, 2, 2, 4, 5])).tolist() == [0, 0, 0, 0, 1, 2]


def test_resized_and_recompressed_images_share_a_group():
    pixels = np.random.default_rng(0).integers(256, size=(8, 6, 6, 3), dtype=np.uint8)
    originals, copies = [Image.fromarray(x).resize((120, 90)) for x in pixels], []
    for image in originals[:4]:
        image.resize((80, 60)).save(encoded := io.BytesIO(), "JPEG", quality=70)
        copies.append(Image.open(encoded).convert("RGB"))
    groups = group_images(ImageList(originals + copies), np.arange(12) % 2)
    assert (len(set(groups)), list(groups[8:])) == (8, list(groups[:4]))
