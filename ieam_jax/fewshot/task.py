"""The few-shot task."""

from collections.abc import Callable

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.config.requirements import Requirement, Trait
from ieam_jax.data.cross_domain import join_datasets
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, EpisodeRequirements
from ieam_jax.data.splits import FewShotSplits
from ieam_jax.errors import UserError
from ieam_jax.fewshot import objective
from ieam_jax.fewshot.accuracy import evaluate_classifier
from ieam_jax.fewshot.classifier import ExampleClassifier
from ieam_jax.fewshot.experiment import FewShotExperiment
from ieam_jax.fewshot.heads.base import create_head
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.tasks.task import TASKS, Results, Task
from ieam_jax.weights.backbone import Backbone
from ieam_jax.weights.initial import InitialWeights


@TASKS.register("few_shot")
class FewShotTask(Task[FewShotConfig, FewShotSplits, ExampleClassifier]):
    def list_traits(self) -> list[Requirement]:
        is_episodic = objective.get_training_episode(self.config)
        traits: list[Requirement] = [
            Trait.TRAINABLE,
            Trait.EPISODES if is_episodic else Trait.BATCHES,
        ]
        return traits + [Trait.TRAINING] * (self.config.train.epochs > 0)

    def check(self, backbone: Backbone) -> None:
        create_head(self.config.head, backbone)
        if self.config.uses_names and self.config.data.name != "custom":
            raise UserError("A benchmark's episodes use no names. Use the config custom_fewshot.")
        if self.config.train.epochs:
            objective.choose_micro_batch(self.config, backbone)

    def open_dataset(self) -> Dataset[FewShotSplits]:
        config, is_training = self.config, self.config.train.epochs > 0
        shots = max(*config.test.shots, config.select.shots * is_training)
        episodes = EpisodeRequirements(config.test.ways, shots + config.test.queries, is_training)
        request = self.create_request(episodes=episodes)
        if not config.data.test_name:
            return FEW_SHOT_DATASETS.get(config.data.name)(request)
        build_test = FEW_SHOT_DATASETS.get(config.data.test_name)
        test_request = self.create_request("data.test_source", episodes=episodes)
        return join_datasets(
            FEW_SHOT_DATASETS.get(config.data.name)(request), build_test(test_request)
        )

    def create_experiment(
        self, dataset: Dataset[FewShotSplits], weights: InitialWeights
    ) -> FewShotExperiment:
        return FewShotExperiment(self.config, dataset, weights)

    def evaluate(
        self, classifier: Classifier, open_dataset: Callable[[], Dataset[FewShotSplits]]
    ) -> Results:
        """The model holds its test images' features, so it needs data only for names."""
        return {"test": evaluate_classifier(self.config, classifier, open_dataset)}
