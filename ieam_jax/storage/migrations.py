"""Conversions from each released format to the next. They use literals, which no change affects."""

from typing import Any


def migrate_run_config_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 2 records the version of its defaults."""
    config = content["config"]
    if not config["fast"]["on"]:  # Its other values had no effect, and vary among stored runs.
        config = config | {"fast": {"on": False}}
    return content | {"config": config, "defaults_version": 1}


def migrate_model_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 2 describes every head by its registered name and its own settings."""
    content, head = content | {"decoding_version": 1}, content.get("head", {})
    if content["task"] == "few_shot":
        settings = {
            "baseline++": {"epochs": head["epochs"], "smoothing": head["smoothing"]},
            "logistic": {"l2": head["logistic_l2"]},
        }
        return content | {
            "head": {"kind": head["kind"], "settings": settings.get(head["kind"], {})}
        }
    calibration = content.pop("calibration")
    if head:
        head = head | {"kind": "gaussian"}
    else:
        head = {
            "kind": "attributes",
            "settings": {
                "score": calibration["score"],
                "scaling": content.pop("attribute_scaling"),
            },
            "readout": {"blocks": 1, "patches": False},
        }
    return content | {"head": head, "gamma": calibration["gamma"]}


def migrate_model_2(content: dict[str, Any]) -> dict[str, Any]:
    """Format 3 holds a calibration, and a zero-shot model's classes that come from examples."""
    return content | ({"example_labels": []} if content["task"] == "zero_shot" else {})


def migrate_model_3(content: dict[str, Any]) -> dict[str, Any]:
    """Format 4 can join names with another model, and records where names' embeddings are from."""
    if content["task"] != "class_names":
        return content
    prompts = ["a photo of a {}.", "a close-up photo of the {}.", "{}"]
    text = {"model": "google/siglip-base-patch16-224", "prompts": prompts}
    return content | {"descriptions": [""] * len(content["class_names"]), "text": text}
