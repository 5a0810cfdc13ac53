"""The model repositories in the Hugging Face Hub's cache: list them, and delete one."""

from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hub

from mtplx.cache_store import delete_path, folder_size
from mtplx.types import ModelError

_PREFIX = "models--"


@dataclass(frozen=True)
class Repository:
    name: str
    folder: Path
    snapshot: Path | None  # the files of its main branch, or else of its newest revision
    size_bytes: int
    freed_bytes: int  # less than its size if another repository shares some of its files
    _deletion: hub.DeleteCacheStrategy | None

    def delete(self) -> None:
        """Delete every revision, and the files of unfinished downloads."""
        if self._deletion:
            self._deletion.execute()
        else:
            delete_path(self.folder)
        if self.folder.exists():  # the Hub's client only logs what it could not delete
            raise ModelError(f"Cannot delete all of {self.folder}. Check its permissions.")


def repositories() -> list[Repository]:
    cache = Path(hub.constants.HF_HUB_CACHE).expanduser().resolve()
    if not cache.is_dir():
        return []
    scan = hub.scan_cache_dir(cache)
    sound = {found.repo_path: found for found in scan.repos if found.revisions}
    return [
        _sound_repository(sound[folder], scan) if folder in sound else _broken_repository(folder)
        for folder in sorted(cache.glob(f"{_PREFIX}*"))
        if folder.is_dir()
    ]


def _sound_repository(found: hub.CachedRepoInfo, scan: hub.HFCacheInfo) -> Repository:
    newest = max(found.revisions, key=lambda revision: revision.last_modified)
    snapshot = found.refs.get("main", newest).snapshot_path
    # A fork can have the same commit hashes, so the deletion must not see other repositories.
    alone = replace(scan, repos=frozenset([found]))
    deletion = alone.delete_revisions(*(revision.commit_hash for revision in found.revisions))
    partial = sum(
        file.size_on_disk
        for file in scan.incomplete_files
        if file.file_path.is_relative_to(found.repo_path)
    )
    size, freed = found.size_on_disk + partial, deletion.expected_freed_size + partial
    return Repository(found.repo_id, found.repo_path, snapshot, size, freed, deletion)


def _broken_repository(folder: Path) -> Repository:
    """One that the Hub's client does not list: it has no finished file, or a link is broken."""
    name = folder.name.removeprefix(_PREFIX).replace("--", "/")
    size = folder_size(folder / "blobs")
    return Repository(name, folder, None, size, size, None)
