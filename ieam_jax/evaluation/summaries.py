"""A run's results in words. This module imports nothing heavy."""

from collections.abc import Iterator, Mapping
from typing import Any

from ieam_jax.errors import format_truncated_list

_CORRECT = "of new images to be labelled correctly"
_METHODS = {"folds": "by cross-validation", "holdout": "on one held-out split"}


def describe_results(results: Mapping[str, Any]) -> list[str]:
    """The estimate for a user's data first, if there is one, and then the test's figures."""
    lines: list[str] = []
    if "cross_validation" in results:
        lines += describe_estimate(results["cross_validation"])
    elif results["test"] is None:
        lines.append(results["unmeasured"])
    if names := results.get("names"):
        lines += describe_names(names)
    if scores := results.get("user_test"):
        lines.append(
            f"On your test split, {scores['balanced_accuracy']:.1f}% are labelled correctly, "
            f"averaged over its classes ({format_interval(scores)})."
        )
    if results["test"] is not None:
        lines += filter(None, [results.get("test_scope")])
        label = "  transductive" * results["transductive"]
        lines += [line + label for line in _describe_test(results["task"], results["test"])]
    return lines


def describe_estimate(estimate: Mapping[str, Any] | None) -> Iterator[str]:
    if estimate is None:
        yield "The accuracy cannot be estimated, since no class has two distinct images."
        return
    counts = estimate["group_counts"]
    count = estimate.get("scored_count") or sum(counts.values())
    source = f"estimated {_METHODS[estimate['method']]} from {count:,} distinct images"
    if "balanced_accuracy" in estimate:
        accuracy = estimate["balanced_accuracy"]
        yield f"Expect {accuracy:.1f}% {_CORRECT} ({format_interval(estimate)})."
        yield f"That is the average over your {len(counts):,} classes, {source}."
    elif estimate["harmonic"] is None:
        yield f"Expect {estimate['seen']:.1f}% {_CORRECT} in classes with images, {source}."
        yield "For classes without images, an estimate takes three classes with images."
    else:
        yield (
            f"Expect {estimate['seen']:.1f}% {_CORRECT} in classes with images, and "
            f"{estimate['unseen']:.1f}% in classes without."
        )
        harmonic = f"{estimate['harmonic']:.1f} ({format_interval(estimate)})"
        yield f"Their harmonic mean is {harmonic}, {source}."
    if unscored := [name for name, recall in estimate["per_class"].items() if recall is None]:
        yield (
            "These classes have too few distinct images to be scored, which widens the interval: "
            f"{format_truncated_list(unscored, 20)}."
        )


def describe_names(names: Mapping[str, Any]) -> Iterator[str]:
    """How a model's names were weighed."""
    checked, doubted = names["checked_count"], names["doubted_classes"]
    if checked:
        yield (
            f"{checked - len(doubted):,} of {checked:,} class names fit their images. Names have "
            f"the weight {names['weight']:.2f}, where the other evidence has 1."
        )
    else:
        yield (
            "The model's training images are not at hand, so its classes' names cannot be checked, "
            "and are not used. To use them, train with data.class_names."
        )
    if 0 < len(doubted) < checked:
        yield f"These names count for little: {format_truncated_list(doubted, 20)}."
    if added := names["added_classes"]:
        yield (
            "These classes have only a name, so their accuracy is unmeasured and their "
            f"probabilities are not calibrated: {format_truncated_list(added, 20)}."
        )


def describe_scores(scores: Mapping[str, Any]) -> Iterator[str]:
    """The result of `evaluate --images`."""
    if scores["per_class"]:
        interval = f" ({format_interval(scores)})"
        has_sides = "harmonic" in scores
        yield (
            f"{scores['balanced_accuracy']:.1f}% of {scores['image_count']:,} images are labelled "
            f"correctly, averaged over {len(scores['per_class']):,} classes"
            f"{'' if has_sides else interval}."
        )
        if has_sides:
            yield "S {seen:.1f}  U {unseen:.1f}  H {harmonic:.1f}".format(**scores) + interval
        worst = sorted(scores["per_class"].items(), key=lambda entry: entry[1])
        entries = [f"{name} {recall:.0f}%" for name, recall in worst]
        yield f"By class, worst first: {format_truncated_list(entries, 20)}."
    for kind in "known", "other":
        if (percent := scores[f"{kind}_flagged"]) is not None:
            yield f"{percent:.1f}% of the images of {kind} classes are flagged as unknown."


def format_interval(estimate: Mapping[str, Any]) -> str:
    return "95% interval {:.1f} to {:.1f}".format(*estimate["interval"])


def _describe_test(task: str, test: Mapping[str, Any]) -> Iterator[str]:
    if task == "zero_shot":
        yield (
            "S {seen:.1f}  U {unseen:.1f}  H {harmonic:.1f}  "
            "(unseen classes alone {zsl:.1f}, AUSUC {ausuc:.1f})".format(**test)
        )
        return
    for shots, metrics in test.items():
        title = f"{shots}-shot" if shots.isdigit() else "Accuracy on your test split:"
        yield "{} {accuracy:.2f} ± {ci95:.2f}".format(title, **metrics)
