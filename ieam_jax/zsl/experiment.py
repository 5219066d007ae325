"""The two-stage protocol that all zero-shot heads follow.

The select stage chooses γ and other settings on validation classes. The final stage then learns
from all seen classes.
"""

import numpy as np

from ieam_jax import hosts
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import ZeroShotSplits
from ieam_jax.evaluation.estimates import Recalls, summarize_accuracy
from ieam_jax.storage.arrays import save_arrays
from ieam_jax.storage.layout import RunLayout
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.tasks.task import Experiment, Results
from ieam_jax.weights.backbone import Variables
from ieam_jax.weights.initial import InitialWeights
from ieam_jax.zsl.classes import Classes
from ieam_jax.zsl.classifier import AttributeClassifier, compute_test_metrics
from ieam_jax.zsl.heads import Head
from ieam_jax.zsl.stages import StageSplit, split_final_stage, split_refit_stage, split_select_stage


class ZeroShotExperiment(Experiment[AttributeClassifier]):
    def __init__(
        self,
        config: ZeroShotConfig,
        dataset: Dataset[ZeroShotSplits],
        weights: InitialWeights,
        *,
        selects: bool,
    ) -> None:
        self.config, self.dataset, self.weights = config, dataset, weights
        self.select_split = None
        if selects and len(dataset.splits.val) and not dataset.unmeasured:
            self.select_split = split_select_stage(dataset, config.select.holdout)
        self.final_split, self.refit_split = split_final_stage(dataset), split_refit_stage(dataset)

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.dataset.fingerprints

    @property
    def tested_train(self) -> np.ndarray:
        return self.final_split.train

    def test(self, classifier: Classifier, layout: RunLayout) -> dict[str, float]:
        base = AttributeClassifier.get_base(classifier)
        outputs, adapt = self._compute_test_outputs(base), self.config.head.transductive
        arrays = {base.classes.head.outputs_name: outputs}
        hosts.run_on_primary(lambda: save_arrays(layout.predictions, arrays))
        return compute_test_metrics(classifier, outputs, self.dataset, adapt=adapt)

    def score_user_test(self, classifier: Classifier) -> Results:
        splits, base = self.dataset.splits, AttributeClassifier.get_base(classifier)
        if splits.user_test is None:
            return {}
        outputs = self._compute_test_outputs(base)
        outputs = classifier.complete_outputs(outputs, self.dataset, splits.test)
        labels, groups = splits.labels[splits.test], splits.get_groups()[splits.test]
        names = np.array(classifier.candidate_names)[classifier.predict_columns(outputs)]
        is_correct = names == np.array(splits.class_names)[labels]
        recalls = Recalls.measure(labels, is_correct, groups, len(splits.class_names))
        return {"user_test": summarize_accuracy(recalls.select(np.unique(labels)))}

    def _compute_test_outputs(self, classifier: AttributeClassifier) -> np.ndarray:
        return classifier.compute_test_outputs(self.dataset, self.config.train)

    def _create_classes(self, split: StageSplit, head: Head) -> Classes:
        return Classes(self.dataset.splits.attributes, split.seen, split.unseen, head)

    def _create_classifier(
        self, variables: Variables, classes: Classes, gamma: float
    ) -> AttributeClassifier:
        names = self.dataset.splits.class_names, self.dataset.attribute_names
        return AttributeClassifier(self.weights.backbone, variables, classes, *names, gamma)
