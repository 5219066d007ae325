"""Train on the base classes, and keep the epoch that does best on the validation classes."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from ieam_jax import hosts
from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import FewShotSplits, hold_out
from ieam_jax.evaluation.cross_validation import CrossValidation, analyze_predictions
from ieam_jax.fewshot import batches, evaluation, objective
from ieam_jax.fewshot.accuracy import evaluate_classifier, evaluate_queries
from ieam_jax.fewshot.classifier import ExampleClassifier
from ieam_jax.fewshot.cross_validation import cross_validate, predict_held_out
from ieam_jax.fewshot.episodes import EpisodeShape
from ieam_jax.fewshot.fitting import check_support_size
from ieam_jax.fewshot.heads.base import create_head
from ieam_jax.inference.batched import Inference
from ieam_jax.inference.feature_cache import FeatureCache
from ieam_jax.storage.layout import RunLayout
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.tasks.task import Experiment, FinalModel, Results
from ieam_jax.training import duration, loop
from ieam_jax.utils.console import logger
from ieam_jax.weights.backbone import Variables, nest_backbone_variables, select_backbone_variables
from ieam_jax.weights.initial import InitialWeights

_BASE_STAGE, _REFIT_STAGE, _HOLDOUT_STAGE = "base", "all", "holdout"
_HOLDOUT_FRACTION = 0.25


class FewShotExperiment(Experiment[ExampleClassifier]):
    def __init__(
        self, config: FewShotConfig, dataset: Dataset[FewShotSplits], weights: InitialWeights
    ) -> None:
        self.config, self.dataset, self.weights = config, dataset, weights
        splits, backbone = dataset.splits, weights.backbone
        self._head = create_head(config.head, backbone)
        self._images_per_step = objective.count_images_per_step(config)
        self._step_count = self._count_steps(splits.base, Fraction(config.train.epochs))
        self._selects = config.select.length and self._step_count > 0 and len(splits.val) > 0
        self._validation = EpisodeShape(config.test.ways, config.select.shots, config.test.queries)
        self._duration: duration.DurationEstimate | None = None
        self._inference = Inference(
            backbone.compute_features,
            backbone,
            ExampleClassifier.get_preprocessor(backbone),
            config.train.strategy,
        )
        self._check_episodes()
        known = splits.final_train if dataset.is_user_data else splits.novel
        check_support_size(self._head, splits.labels[known])

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.dataset.fingerprints

    @property
    def tested_train(self) -> np.ndarray | None:
        return self.dataset.splits.support

    def plan(self, layout: RunLayout) -> None:
        splits, refit_steps = self.dataset.splits, 0
        steps = loop.count_remaining_steps(layout, _BASE_STAGE, self._step_count)
        steps_per_epoch = self._count_steps_per_epoch(splits.base)
        if self.dataset.is_user_data:
            epochs = Fraction(self._step_count, steps_per_epoch)
            stage_count = self.dataset.is_refitted + 1 - _HOLDOUT_FRACTION
            refit_steps = round(stage_count * self._count_steps(splits.final_train, epochs))
        self._duration = duration.estimate_training(
            self.config,
            images_per_step=self._images_per_step,
            step_count=steps + refit_steps,
            validation_count=self._selects * math.ceil(steps / steps_per_epoch),
            validation_image_count=len(splits.val),
            test_image_count=len(splits.novel),
        )

    def fit(self, layout: RunLayout) -> tuple[ExampleClassifier, Results]:
        splits = self.dataset.splits
        variables, history = self._train(
            _BASE_STAGE, splits.base, self._step_count, layout, selects=self._selects
        )
        step = history.get_best_step("accuracy") if self._selects else self._step_count
        self._epochs = Fraction(step, self._count_steps_per_epoch(splits.base))
        if self._selects:
            logger.info(f"Keeping epoch {float(self._epochs):.3g}.")
        known, queries = splits.novel, None
        if self.dataset.unmeasured:
            known = splits.final_train
        elif splits.support is not None:
            known, queries = splits.support, splits.novel
        return self._create_classifier(variables, known, queries, is_trained=step > 0), {
            "chosen": {"epochs": float(self._epochs), "steps": step},
            "validation": history.validations.get(step),
            "throughput": loop.summarize_throughput(history),
        }

    def test(self, classifier: Classifier, layout: RunLayout) -> dict[str, dict[str, float]]:
        return evaluate_classifier(self.config, classifier, lambda: self.dataset)

    def finalize(
        self, tested: ExampleClassifier, layout: RunLayout
    ) -> FinalModel[ExampleClassifier]:
        splits, final = self.dataset.splits, tested
        if not self.dataset.is_user_data:
            arguments = final.head, final.features, final.labels, final.class_names
            final = final.with_validation(cross_validate(*arguments, max_fold_count=1))
            return FinalModel(final, splits.novel)
        indices, is_trained = splits.final_train, self._epochs > 0
        if self.dataset.is_refitted:
            variables = self._train_again(_REFIT_STAGE, indices, layout)
            final = self._create_classifier(variables, indices, is_trained=is_trained)
        if is_trained:
            validation = self._validate_on_one_split(final.class_names, layout)
        else:
            arguments = final.head, final.features, final.labels, final.class_names
            validation = cross_validate(*arguments, splits.get_groups()[indices])
        classes = splits.get_classes(indices)
        return FinalModel(
            final.with_validation(validation),
            indices,
            validation and validation.with_numbering(indices, classes),
        )

    def _validate_on_one_split(self, names: list[str], layout: RunLayout) -> CrossValidation | None:
        """A network that has trained on an image cannot be scored on it, so another one trains."""
        splits = self.dataset.splits
        indices, groups = splits.final_train, splits.get_groups()
        is_held_out = np.isin(indices, hold_out(indices, splits.labels, _HOLDOUT_FRACTION, groups))
        if not is_held_out.any():
            return None
        variables = self._train_again(_HOLDOUT_STAGE, indices[~is_held_out], layout)
        model = self._create_classifier(variables, indices)
        held_out = predict_held_out(model.head, model.features, model.labels, is_held_out)
        return analyze_predictions(
            held_out,
            model.labels,
            groups[indices],
            names,
            method="holdout",
            default_scale=self._head.default_scale,
        )

    def _train_again(self, name: str, split: np.ndarray, layout: RunLayout) -> Variables:
        steps = self._count_steps(split, self._epochs)
        return self._train(name, split, steps, layout, selects=False)[0]

    def _check_episodes(self) -> None:
        splits = self.dataset.splits
        has_episodes = not self.dataset.unmeasured and splits.support is None
        tests = evaluation.list_test_shapes(self.config) if has_episodes else []
        uses = [(shape, splits.novel) for shape in tests]
        if self._selects and has_episodes:
            uses.append((self._validation, splits.val))
        if self._step_count and (shape := objective.get_training_episode(self.config)):
            uses.append((shape, splits.base))
        for shape, split in uses:
            shape.check(splits.labels[split], splits.class_names)

    def _count_steps_per_epoch(self, split: np.ndarray) -> int:
        return max(math.ceil(len(split) / self._images_per_step), 1)

    def _count_steps(self, split: np.ndarray, epochs: Fraction) -> int:
        return loop.count_steps(self.config.train, epochs, self._count_steps_per_epoch(split))

    def _train(
        self, name: str, split: np.ndarray, steps: int, layout: RunLayout, *, selects: bool
    ) -> tuple[Variables, loop.History]:
        """The model's variables after a stage."""
        if not steps and (variables := self.weights.load()):
            return nest_backbone_variables(variables), loop.History()
        config, backbone = self.config, self.weights.backbone
        steps_per_epoch = self._count_steps_per_epoch(split)
        class_count = len(self.dataset.splits.get_classes(split))
        learner = objective.create_learner(config, backbone, class_count, steps_per_epoch)
        if not steps:
            return hosts.all_gather(learner.init_state().variables), loop.History()
        stage = loop.Stage(
            name=name,
            steps=steps,
            steps_per_epoch=steps_per_epoch,
            images_per_step=self._images_per_step,
            learner=learner,
            load_pretrained=self.weights.load,
            feed=batches.create_feed(config, backbone, self.dataset, split),
            validate=self._create_validator() if selects else None,
            keep_best="accuracy" if selects else None,
            duration=self._duration,
        )
        return loop.fit(stage, layout, config.train)

    def _create_validator(self) -> Callable[[Variables], dict[str, float]]:
        config, splits = self.config, self.dataset.splits
        if (support := splits.support) is not None:
            return lambda variables: evaluate_queries(
                self._create_classifier(variables, support, splits.val)
            )
        compute_features = self._inference.bind_split(self.dataset, splits.val)

        def validate(variables: Variables) -> dict[str, float]:
            accuracies = evaluation.episode_accuracies(
                self._head,
                compute_features(select_backbone_variables(variables)),
                splits.labels[splits.val],
                self._validation,
                config.select.episodes,
                strategy=config.train.strategy,
                params=variables["params"].get("classifier"),
            )
            return evaluation.summarize_accuracies(accuracies)

        return validate

    def _create_classifier(
        self,
        variables: Variables,
        known: np.ndarray,
        queries: np.ndarray | None = None,
        *,
        is_trained: bool = True,
    ) -> ExampleClassifier:
        splits, backbone = self.dataset.splits, self.weights.backbone
        learned = self._head.select_learned(variables["params"].get("classifier", {}))
        head = self._head.with_learned({name: float(x) for name, x in learned.items()})
        variables = select_backbone_variables(variables)
        compute_features: Callable[[Dataset, np.ndarray], np.ndarray]
        if is_trained:
            compute_features = functools.partial(self._inference, variables)
        else:
            preprocessor, strategy = self._inference.preprocessor, self.config.train.strategy
            compute_features = FeatureCache(backbone, variables, preprocessor, strategy)
        classes = splits.get_classes(known)
        if known is splits.novel and splits.groups is not None:  # No name may affect the episodes.
            classes = classes[np.argsort(np.unique(splits.labels[known], return_index=True)[1])]
        sorter = np.argsort(classes)

        def load_split(indices: np.ndarray) -> dict[str, Any]:
            labels = sorter[np.searchsorted(classes, splits.labels[indices], sorter=sorter)]
            return {"features": compute_features(self.dataset, indices), "labels": labels}

        return ExampleClassifier(
            backbone,
            variables,
            **load_split(known),
            class_names=[splits.class_names[label] for label in classes],
            head=head,
            queries=None if queries is None else load_split(queries),
        )
