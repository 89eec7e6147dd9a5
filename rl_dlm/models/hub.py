"""Downloads files of a hub repository by name, all from one commit. It never asks for a list of them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

_THREADS = 8


def _is_absent(error: BaseException | None) -> bool:
    """Says whether the server answered that it has no such file. A mirror on a bucket answers 403."""
    response = getattr(error, "response", None)
    return error is not None and (getattr(response, "status_code", None) in (403, 404) or _is_absent(error.__cause__))


@dataclass(frozen=True)
class Snapshot:
    hub_id: str
    folder: Path
    """Its folder in the cache, which is named by the commit."""
    online: bool

    def download(self, names: Sequence[str]) -> None:
        """Downloads those of the files that the repository has. Any other failure raises OSError."""
        if self.online:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(self._download, names))

    def _download(self, name: str) -> None:
        if try_to_load_from_cache(self.hub_id, name, revision=self.folder.name) is not None:
            return  # the cache has it, or has noted that there is none
        try:
            hf_hub_download(self.hub_id, name, revision=self.folder.name)
        except Exception as error:  # the hub client and its HTTP library share no base class
            if not _is_absent(error):
                raise OSError(f"{name}: {error}") from error


def open_snapshot(hub_id: str, revision: str | None, configs: Sequence[str]) -> Snapshot:
    """Finds the snapshot that has one of the `configs`: on the hub or, if that does not answer, in the cache."""
    errors = []
    for name in configs:
        try:
            # A download alone would not tell a hub that is out of reach from one that lacks a file.
            get_hf_file_metadata(hf_hub_url(hub_id, name, revision=revision))
            return Snapshot(hub_id, Path(hf_hub_download(hub_id, name, revision=revision)).parent, online=True)
        except HFValidationError:
            raise
        except Exception as error:
            errors.append(error)
            if not _is_absent(error):
                break
    for name in configs:
        if isinstance(cached := try_to_load_from_cache(hub_id, name, revision=revision), str):
            return Snapshot(hub_id, Path(cached).parent, online=False)
    raise OSError(str(errors[0])) from errors[0]
