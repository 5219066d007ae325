"""The zero-shot task."""

from collections.abc import Callable
from pathlib import Path

from ieam_jax.config.requirements import Requirement, Trait
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data import sources
from ieam_jax.data.benchmark_attributes import replace_attributes
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import ZERO_SHOT_DATASETS
from ieam_jax.data.feature_dataset import FeatureDataset
from ieam_jax.data.splits import ZeroShotSplits
from ieam_jax.errors import UserError
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.tasks.task import TASKS, Results, Task
from ieam_jax.training.batch_sizes import get_micro_batch_size
from ieam_jax.utils.console import logger
from ieam_jax.weights.backbone import Backbone, Readout
from ieam_jax.weights.initial import InitialWeights
from ieam_jax.zsl import batches
from ieam_jax.zsl.classifier import AttributeClassifier, compute_test_metrics
from ieam_jax.zsl.experiment import ZeroShotExperiment
from ieam_jax.zsl.fine_tuning import FineTuningExperiment
from ieam_jax.zsl.frozen import FrozenExperiment
from ieam_jax.zsl.heads import ZERO_SHOT_HEADS, FeatureHead
from ieam_jax.zsl.losses import create_loss
from ieam_jax.zsl.settings import get_initial_settings

_MIN_PUBLISHED_GAMMA = 0.4


@TASKS.register("zero_shot")
class ZeroShotTask(Task[ZeroShotConfig, ZeroShotSplits, AttributeClassifier]):
    def list_traits(self) -> list[Requirement]:
        training: list[Requirement] = [Trait.TRAINABLE, Trait.TRAINING, Trait.BATCHES]
        traits = [Trait.FEATURE_HEAD] if self._feature_head else training
        data = self.config.data
        uses_folds = self._feature_head and data.name == "custom" and data.split_version > 1
        return [*traits, *[Trait.VALIDATION] * (self._selects and not uses_folds)]

    def check(self, backbone: Backbone) -> None:
        config = self.config
        if config.head.transductive:
            ZERO_SHOT_HEADS.get(config.head.kind).check_adaptable()
        if self._feature_head:
            if config.rotation.sources != "none" or config.score.kind != "cosine":
                raise UserError(
                    f"The head {config.head.kind} trains nothing. Use it with the recipe frozen, "
                    "and leave out rotation.sources and score.kind."
                )
            get_initial_settings(self._feature_head, config.head)
            backbone.check_readout(Readout.from_config(config.features))
            return
        if not config.train.epochs:
            raise UserError(
                "train.epochs must be above 0. To train nothing, use the recipe frozen."
            )
        if config.uses_names and config.data.name != "custom" and not self._selects:
            raise UserError("Names are weighed after a select stage. Set score.gamma=None.")
        if config.head.options:
            raise UserError("The head attributes takes no head.options. Leave them out.")
        if config.score.kind == "cosine" and (config.score.gamma or 0) >= _MIN_PUBLISHED_GAMMA:
            logger.warning(
                f"Warning: score.gamma={config.score.gamma} on cosine scores may send every image "
                "to an unseen class. The paper's values belong to score.kind=softmax."
            )
        sources.get_local_path(config.rotation.pascal, "rotation.pascal")
        sources.get_local_path(config.rotation.folder, "rotation.folder")
        create_loss(config.loss)
        batches.BatchSizes.from_config(config)
        get_micro_batch_size(config, backbone)

    def open_dataset(self) -> Dataset[ZeroShotSplits]:
        data = self.config.data
        request = self.create_request(
            splits=sources.get_local_path(data.splits, "data.splits"),
            attributes=Path(data.attributes) if data.attributes else None,
        )
        if not self.config.uses_images:
            return replace_attributes(FeatureDataset(data.name, request.splits), request.attributes)
        return ZERO_SHOT_DATASETS.get(data.name)(request)

    def create_experiment(
        self, dataset: Dataset[ZeroShotSplits], weights: InitialWeights
    ) -> ZeroShotExperiment:
        arguments = self.config, dataset, weights
        if self._feature_head:
            return FrozenExperiment(*arguments, self._feature_head, selects=self._selects)
        return FineTuningExperiment(*arguments, selects=self._selects)

    def evaluate(
        self, classifier: Classifier, open_dataset: Callable[[], Dataset[ZeroShotSplits]]
    ) -> Results:
        if self.config.head.transductive:
            classifier.check_adaptable()
        dataset, base = open_dataset(), AttributeClassifier.get_base(classifier)
        outputs = base.compute_test_outputs(dataset, self.config.train)
        metrics = compute_test_metrics(
            classifier, outputs, dataset, adapt=self.config.head.transductive
        )
        return {"test": metrics, "data": dataset.describe()}

    @property
    def _feature_head(self) -> type[FeatureHead] | None:
        head_class = ZERO_SHOT_HEADS.get(self.config.head.kind)
        return head_class if issubclass(head_class, FeatureHead) else None

    @property
    def _selects(self) -> bool:
        """Whether the config leaves anything to validation."""
        config = self.config
        if self._feature_head:
            _, search_space = get_initial_settings(self._feature_head, config.head)
            return bool(search_space) or config.score.gamma is None
        return config.select.length or config.score.gamma is None
