"""Files from the Hugging Face Hub."""

import dataclasses
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub.constants
from huggingface_hub import errors

from ieam_jax.errors import UserError, get_first_line
from ieam_jax.weights.timm_checkpoint import CONFIG_FILE, PICKLE_ADVICE, WEIGHTS_FILE

_MAX_TIMEOUT_SECONDS = 24 * 3600
_LOGIN_ADVICE = "run `hf auth login` or set HF_TOKEN"


@dataclasses.dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


def parse_repository(name: str) -> Repository | None:
    """The repository of an `hf-hub:` name, or None for any other kind of name."""
    source, _, location = name.partition(":")
    if source not in ("hf-hub", "hf_hub"):
        return None
    if not (match := re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@([^@\s]+))?", location)):
        raise UserError(f"{name} must be hf-hub:OWNER/NAME or hf-hub:OWNER/NAME@REVISION.")
    return Repository(match[1], match[2])


def download_file(repository: Repository, filename: str) -> Path:
    # Some mirrors have their users set a timeout of decades, which overflows the client's poll.
    constants = huggingface_hub.constants
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    options: dict[str, Any] = {"revision": repository.revision} if repository.revision else {}
    try:
        return Path(huggingface_hub.hf_hub_download(repository.name, filename, **options))
    except Exception as error:  # The Hub's client passes on its HTTP library's errors too.
        raise UserError(
            f"Could not download the weights {repository}: "
            + _describe_failure(error, repository, filename)
        ) from None


def _describe_failure(error: Exception, repository: Repository, filename: str) -> str:
    url = f"https://huggingface.co/{repository.name}"
    match error:
        case errors.GatedRepoError():
            return f"the repository is gated. Request access at {url}, then {_LOGIN_ADVICE}."
        case errors.RevisionNotFoundError():
            return f"the repository has no revision {repository.revision}."
        case errors.RemoteEntryNotFoundError():
            advice = PICKLE_ADVICE if filename == WEIGHTS_FILE else "It must hold a timm model."
            return f"the repository has no {filename}. {advice}"
        case errors.HfHubHTTPError() if error.response.status_code == HTTPStatus.UNAUTHORIZED:
            return (
                f"the Hub answered 401, so {url} is gated, is private or does not exist. "
                f"If the name is right, {_LOGIN_ADVICE}."
            )
    return (
        f"{get_first_line(error)}\nCheck the name, or save {WEIGHTS_FILE} and {CONFIG_FILE} from "
        f"{url} in one directory and give --config.model.backbone=DIRECTORY/{WEIGHTS_FILE}."
    )
