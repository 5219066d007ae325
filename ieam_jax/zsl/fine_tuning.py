"""Runs that train the backbone with the attribute head. Validation also chooses their length."""

import dataclasses
import functools
import math
from fractions import Fraction

import numpy as np

from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import ZeroShotSplits
from ieam_jax.evaluation.calibration import Parameters, create_calibration, fit_parameters
from ieam_jax.evaluation.cross_validation import CrossValidation, analyze_predictions
from ieam_jax.evaluation.held_out import FoldModel, HeldOut, choose_kept_count
from ieam_jax.inference.batched import Inference
from ieam_jax.storage.layout import RunLayout
from ieam_jax.tasks.task import FinalModel, Results
from ieam_jax.training import duration, loop
from ieam_jax.utils.console import logger
from ieam_jax.utils.vectors import l2_normalize
from ieam_jax.weights.backbone import DEFAULT_READOUT, Variables
from ieam_jax.weights.initial import InitialWeights
from ieam_jax.zsl import batches, objective
from ieam_jax.zsl.classes import Classes
from ieam_jax.zsl.classifier import AttributeClassifier
from ieam_jax.zsl.experiment import ZeroShotExperiment
from ieam_jax.zsl.heads.attributes import AttributeHead, Settings
from ieam_jax.zsl.rotation_sources import RotationSources
from ieam_jax.zsl.stage_feeds import StageFeeds
from ieam_jax.zsl.stages import StageSplit, split_holdout_stage

# For data that is too small to validate on. Validation on CUB chose about these.
_DEFAULT_GAMMA = {"cosine": 0.1, "softmax": 0.5}


class FineTuningExperiment(ZeroShotExperiment):
    def __init__(
        self,
        config: ZeroShotConfig,
        dataset: Dataset[ZeroShotSplits],
        weights: InitialWeights,
        *,
        selects: bool,
    ) -> None:
        super().__init__(config, dataset, weights, selects=selects)
        self._sizes = batches.BatchSizes.from_config(config)
        settings = Settings(config.score.kind, config.model.attribute_scaling)
        self._head = AttributeHead(settings, DEFAULT_READOUT)
        self._sources = RotationSources(config, dataset)
        refit_split = self.refit_split if dataset.is_refitted else None
        needs_holdout = dataset.is_user_data and not self.select_split
        self._holdout_split = split_holdout_stage(dataset) if needs_holdout else None
        stages = self.select_split, self.final_split, refit_split, self._holdout_split
        self._splits = [split for split in stages if split]
        self._parameters: Parameters | None = None
        self._duration: duration.DurationEstimate | None = None

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.dataset.fingerprints | self._sources.fingerprints

    def plan(self, layout: RunLayout) -> None:
        """The duration is an upper bound, since validation may choose a shorter final stage."""
        config, select = self.config, self.select_split
        steps = {
            split.name: loop.count_remaining_steps(layout, split.name, self._count_steps(split))
            for split in self._splits
        }
        epochs = steps[select.name] / self._count_steps_per_epoch(select) if select else 0
        self._duration = duration.estimate_training(
            config,
            images_per_step=config.train.batch_size,
            step_count=sum(steps.values()),
            validation_count=math.ceil(epochs),
            validation_image_count=len(select.validation) if select else 0,
            test_image_count=len(self.dataset.splits.test),
        )

    def fit(self, layout: RunLayout) -> tuple[AttributeClassifier, Results]:
        config, final, histories = self.config, self.final_split, []
        epochs, gamma, validation = Fraction(config.train.epochs), config.score.gamma, None
        gamma = _DEFAULT_GAMMA[config.score.kind] if gamma is None else gamma
        if self.select_split:
            histories.append(self._train(self.select_split, epochs, layout)[1])
            step = max(histories[0].validations)
            if config.select.length:
                step = histories[0].get_best_step("harmonic")
                epochs = Fraction(step, self._count_steps_per_epoch(self.select_split))
            validation = dict(histories[0].validations[step])
            gamma = validation.pop("gamma")
            if validation.keys() >= set(Parameters._fields):  # Stored histories may lack them.
                self._parameters = Parameters(*map(validation.pop, Parameters._fields))
            logger.info(f"Final stage: {float(epochs):.3g} epochs, γ {gamma:.3g}.")

        variables, history = self._train(final, epochs, layout)
        self._epochs, steps = epochs, self._count_steps(final, epochs)
        return self._create_classifier(variables, self._create_classes(final, self._head), gamma), {
            "chosen": {
                "score": config.score.kind,
                "gamma": gamma,
                "epochs": min(float(epochs), steps / self._count_steps_per_epoch(final)),
                "steps": steps,
            },
            "validation": validation,
            "throughput": loop.summarize_throughput(*histories, history),
            "attribute_scaling": config.model.attribute_scaling,
            **self._sources.describe(),
        }

    def finalize(
        self, tested: AttributeClassifier, layout: RunLayout
    ) -> FinalModel[AttributeClassifier]:
        final, parameters, validation = tested, self._parameters, None
        if self.dataset.is_refitted:
            final = self._train_classifier(self.refit_split, tested.gamma, layout)
        if split := self._holdout_split:
            model = self._train_classifier(split, tested.gamma, layout)
            validation = self._analyze(model, split.validation)
            parameters = validation.parameters
        elif self.dataset.is_refitted:
            validation = self._analyze(tested, self.dataset.splits.test)
        calibration = create_calibration(_get_references(final.classes), parameters, None)
        split = self.refit_split if self.dataset.is_user_data else self.final_split
        final = dataclasses.replace(final, stored_calibration=calibration)
        return FinalModel(final, split.train, validation)

    def _train_classifier(
        self, split: StageSplit, gamma: float, layout: RunLayout
    ) -> AttributeClassifier:
        split_without_validation = dataclasses.replace(split, validation=split.validation[:0])
        variables, _ = self._train(split_without_validation, self._epochs, layout)
        return self._create_classifier(variables, self._create_classes(split, self._head), gamma)

    def _analyze(self, model: AttributeClassifier, indices: np.ndarray) -> CrossValidation:
        """A network cannot afford folds, so one split gives the estimate."""
        splits = self.dataset.splits
        outputs = self._create_inference()(model.variables, self.dataset, indices)
        held_out = self._predict(model.classes, outputs, indices).with_gamma(model.gamma)
        return analyze_predictions(
            held_out,
            splits.labels,
            splits.get_groups(),
            splits.class_names,
            method="holdout",
            unseen_count=len(self.refit_split.unseen),
        )

    def _predict(self, classes: Classes, outputs: np.ndarray, indices: np.ndarray) -> HeldOut:
        model = FoldModel(
            classes.score, classes.candidates, _get_references(classes), classes.unseen
        )
        kept_count = choose_kept_count(len(indices), len(classes.candidates))
        return model.predict(outputs, indices, self.dataset.splits.labels[indices], kept_count)

    def _create_inference(self) -> Inference:
        backbone = self.weights.backbone
        return Inference(
            functools.partial(self._head.compute_outputs, backbone),
            backbone,
            AttributeClassifier.get_preprocessor(backbone),
            self.config.train.strategy,
        )

    @functools.cached_property
    def _feeds(self) -> StageFeeds:
        step_count = sum(map(self._count_steps, self._splits))
        arguments = self.config, self.dataset, self.weights.backbone, self._sources
        return StageFeeds(*arguments, self._splits, step_count)

    def _count_steps_per_epoch(self, split: StageSplit) -> int:
        return self._sizes.count_steps_per_epoch(split.train)

    def _count_steps(self, split: StageSplit, epochs: Fraction | None = None) -> int:
        """For `epochs`, or by default for the config's maximum."""
        epochs = Fraction(self.config.train.epochs) if epochs is None else epochs
        return loop.count_steps(self.config.train, epochs, self._count_steps_per_epoch(split))

    def _train(
        self, split: StageSplit, epochs: Fraction, layout: RunLayout
    ) -> tuple[Variables, loop.History]:
        config, backbone = self.config, self.weights.backbone
        steps_per_epoch = self._count_steps_per_epoch(split)
        classes = self._create_classes(split, self._head)
        embeddings = classes.embeddings[split.seen]
        compute_outputs = self._create_inference().bind_split(self.dataset, split.validation)
        labels = self.dataset.splits.labels[split.validation]

        def validate(variables: Variables) -> dict[str, float]:
            outputs = np.asarray(compute_outputs(variables))  # The curve needs float64.
            metrics = classes.validate(outputs, labels, config.score.gamma)
            held_out = self._predict(classes, outputs, split.validation).with_gamma(
                metrics["gamma"]
            )
            return metrics | fit_parameters(held_out, self.dataset.splits.get_groups())._asdict()

        stage = loop.Stage(
            name=split.name,
            steps=self._count_steps(split, epochs),
            steps_per_epoch=steps_per_epoch,
            images_per_step=config.train.batch_size,
            learner=objective.create_learner(config, backbone, embeddings, steps_per_epoch),
            load_pretrained=self.weights.load,
            feed=self._feeds.get_feed(split, embeddings),
            validate=validate if len(split.validation) else None,
            duration=self._duration,
        )
        return loop.fit(stage, layout, config.train)


def _get_references(classes: Classes) -> np.ndarray:
    """The network learns to output these for the seen classes' images."""
    return l2_normalize(classes.embeddings[classes.seen], np.float32)
