"""Reading and writing a run directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ieam_jax.config.schema import Config
from ieam_jax.config.validation import restore_config
from ieam_jax.errors import UserError
from ieam_jax.storage import formats
from ieam_jax.storage.layout import MODEL_DESCRIPTION, RunLayout, has_model

Fingerprints = Mapping[str, str]  # Digests of a run's inputs, by the field that locates each.


class RunDirectory(RunLayout):
    def read_config(self) -> tuple[Config, Fingerprints]:
        if not self.config.is_file():
            raise UserError(f"{self.path} holds no run: it has no config.json. Check --workdir.")
        stored = formats.RUN_CONFIG.read(self.config)
        return restore_config(stored["config"], stored["defaults_version"]), stored["fingerprints"]

    def write_config(self, config: Config, fingerprints: Fingerprints) -> None:
        content = {
            "defaults_version": config.provenance.defaults_version,
            "config": config.model_dump(),
            "fingerprints": dict(fingerprints),
        }
        formats.RUN_CONFIG.write(self.config, content)

    def read_results(self) -> dict[str, Any]:
        if not self.results.exists():
            raise UserError(
                f"{self.path} has no results yet. Run its training command to finish it."
            )
        return formats.RESULTS.read(self.results)

    def remove_results(self) -> None:
        outputs = self.results, self.report, self.held_out, self.examples
        for path in *outputs, self.measured / MODEL_DESCRIPTION:
            path.unlink(missing_ok=True)

    def has_finished(self, config: Config) -> bool:
        """Whether it holds a model and results of the config's length."""
        if not (self.results.exists() and has_model(self.model)):
            return False
        return self.read_results()["length_limit"] == config.length_limit

    def find_final_model(self) -> Path:
        """The model's directory, which may also stand alone."""
        if has_model(self.path):
            return self.path
        if not has_model(self.model):
            self.read_config()
            raise UserError(f"{self.path} has no model yet. Run its training command to finish it.")
        return self.model

    def find_tested_model(self) -> Path:
        """The model that the results are of. A user's final one has learned the test images too."""
        if has_model(self.measured):
            return self.measured
        if self.measured.exists():  # It is being replaced, unless the run has finished without one.
            self.read_results()
        return self.find_final_model()
