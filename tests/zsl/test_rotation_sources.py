import io
import shutil

import numpy as np
import pytest
from PIL import Image

from ieam_jax.data import unlabelled
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.errors import UserError
from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.tasks.task import create_task
from ieam_jax.weights.initial import create_backbone, prepare_weights
from ieam_jax.zsl import batches
from tests.helpers import write_images


def create_experiment(toy, sources, **paths):
    paths = {f"rotation__{name}": path for name, path in paths.items()}
    config = toy.config(rotation__sources=sources, **paths)
    weights = prepare_weights(config, create_backbone(config))
    return create_task(config).create_experiment(prepare_dataset(config), weights)


def read_images(pool):
    return sorted(pool.read_image(index) for index in pool.indices)


def test_each_stage_rotates_the_union_of_its_own_sources(toy, tmp_path):
    voc = write_images(tmp_path / "voc", [f"VOC2012/JPEGImages/{n}.jpg" for n in "abc"], 10)
    (voc / "VOC2012/ImageSets/Main").mkdir(parents=True)
    (voc / "VOC2012/ImageSets/Main/train.txt").write_text("c\r\na\r\n")
    own = write_images(tmp_path / "own", ["x.JPG", "d/x.jpeg", ".git/d/y.jpg", "._x.JPG", "x.doc"])
    external = [*voc.rglob("[ac].jpg"), own / "x.JPG", own / "d/x.jpeg"]
    experiment = create_experiment(toy, "seen+unseen+pascal+folder", pascal=voc, folder=own)
    for split, unseen in (experiment.select_split, "val"), (experiment.final_split, "test_unseen"):
        internal = [toy.images / toy.paths[n] for n in (*split.train, *toy.split_indices[unseen])]
        pool = experiment._sources.create_pool(split.train, split.unseen_images)
        assert read_images(pool) == sorted(path.read_bytes() for path in internal + external)

    experiment = create_experiment(toy, "folder", folder=own)
    pool = experiment._sources.create_pool(
        experiment.final_split.train, experiment.final_split.unseen_images
    )
    batch = batches.stream_batches(
        experiment.config,
        Preprocessor("stretch", 16),
        experiment.dataset,
        experiment.final_split.train,
        pool,
        toy.attributes,
    )[5]
    expected = {Preprocessor("stretch", 16)(path.read_bytes()).tobytes() for path in external[2:]}
    assert {image.tobytes() for image in batch["unlabelled"]} == expected


def test_archive_equals_its_directory(tmp_path):
    own = write_images(tmp_path / "own", ["x.jpg", "d/x.png"])
    archive = tmp_path / shutil.make_archive(tmp_path / "own", "gztar", own)
    assert (
        unlabelled.select_directory(archive).get_digests()
        == unlabelled.select_directory(own).get_digests()
    )


def test_voc_sample_has_no_list_and_gives_all_its_images(real_data):
    assert len(unlabelled.select_pascal(real_data / "voc2012-sample").names) == 64


def test_exif_orientation_is_applied_first():
    sideways, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # The camera's top was to the image's left.
    Image.fromarray(np.uint8([[255, 0], [255, 0]])).save(sideways, "PNG", exif=exif)
    assert Preprocessor("stretch", 2)(sideways.getvalue())[..., 0].tolist() == [[255, 255], [0, 0]]


def test_invalid_directories(toy, tmp_path):
    (tmp_path / "empty").mkdir()
    write_images(tmp_path / "broken", ["a.jpg"]).joinpath("b.png").write_text("<html>")
    for directory, message in [
        (toy.images, "rotation.folder holds test images"),
        (tmp_path / "empty", "rotation.folder contains no images"),
        (tmp_path / "broken", "rotation.folder are not readable images: b.png"),
    ]:
        with pytest.raises(UserError, match=message):
            create_experiment(toy, "folder", folder=directory)


def test_changed_images_make_another_run(toy, tmp_path):
    own = write_images(tmp_path / "own", ["x.jpg"])
    before = create_experiment(toy, "folder", folder=own).fingerprints
    assert (
        create_experiment(toy, "folder", folder=write_images(own, ["y.jpg"])).fingerprints != before
    )
