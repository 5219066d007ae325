"""Published archives, downloaded once and verified."""

import dataclasses
import errno
import tarfile
import zipfile
from pathlib import Path

import filelock

from ieam_jax.data import sources
from ieam_jax.errors import UserError
from ieam_jax.utils import files
from ieam_jax.utils.console import logger


@dataclasses.dataclass(frozen=True)
class Download:
    url: str
    field: str  # The config field that takes a local copy.
    md5: str | None = None

    @property
    def path(self) -> Path:
        return sources.get_data_directory() / "downloads" / self.url.rpartition("/")[2]

    def fetch(self) -> Path:
        """The archive, downloaded unless a valid copy exists."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{self.path}.lock"):
            if self.path.exists():
                self._verify(self.path, f"{self.path} is not the file at {self.url}")
                return self.path
            import pooch  # It is slow to import, and seldom needed.

            logger.info(f"Downloading {self.url}")
            failure = f"Could not download {self.url}"
            partial = self.path.with_name(f"{self.path.name}.partial")
            try:
                pooch.HTTPDownloader(progressbar=True, chunk_size=2**20)(self.url, partial, None)
                self._verify(partial, failure)
                return partial.rename(self.path)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise sources.create_write_error(self.path, error) from None
                raise self._create_error(f"{failure}: {error}") from None
            finally:
                partial.unlink(missing_ok=True)

    def _verify(self, path: Path, failure: str) -> None:
        if not (zipfile.is_zipfile(path) or tarfile.is_tarfile(path)):
            raise self._create_error(f"{failure}: the content is not an archive")
        if self.md5 and (actual := files.digest_file(path, "md5")) != self.md5:
            raise self._create_error(f"{failure}: its MD5 checksum is {actual}, not {self.md5}")

    def _create_error(self, cause: str) -> UserError:
        return UserError(
            f"{cause}.\nDownload {self.path.name} yourself and save it as {self.path}, or give "
            f"the archive or its unpacked directory as --config.{self.field}=PATH."
        )
