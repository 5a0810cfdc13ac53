"""Which repositories in the Hub's cache `mtplx rm` deletes, and which it keeps."""

from dataclasses import dataclass, field
from pathlib import Path

from mtplx.files import suggestion
from mtplx.models.files import hub_cache
from mtplx.models.files.hub_cache import Repository
from mtplx.models.files.installed import HUB_CACHE, InstalledModel, installed_models
from mtplx.models.files.packs import Pack, all_packs
from mtplx.types import ModelError


@dataclass(frozen=True)
class Removal:
    repositories: list[Repository] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what is kept, and what else is affected

    @property
    def freed_bytes(self) -> int:
        return sum(repository.freed_bytes for repository in self.repositories)


def target_ids(pack: Pack) -> set[str]:
    """The Hub id of each build of a pack's target model, in lower case."""
    return {name.lower() for name in (pack.file.trunk, pack.file.trunk_float16) if name}


def drafter_ids(pack: Pack) -> set[str]:
    """The same for its head and its block drafters."""
    return {name.lower() for name in (pack.head, *pack.drafters.values()) if name}


def packs_using(name: str, packs: list[Pack]) -> list[Pack]:
    return [pack for pack in packs if name.lower() in target_ids(pack) | drafter_ids(pack)]


def plan_removal(model: str) -> Removal:
    """For a Hub id, that repository. For a pack, also the drafters that nothing else needs."""
    packs, installed = all_packs(), installed_models()
    pack = next((each for each in packs if model.lower() in each.names), None)
    targets = target_ids(pack) if pack else {model.lower()}
    drafters = drafter_ids(pack) - targets if pack else set()
    remaining = [each for each in installed if each.name.lower() not in targets]
    other_packs = [each for each in packs if each != pack]
    removal = Removal()
    for repository in hub_cache.repositories():
        name = repository.name
        users = packs_using(name, other_packs)
        if name.lower() in targets:
            removal.repositories.append(repository)
            removal.notes.extend(f"The pack {user.name} uses {name}." for user in users)
        elif name.lower() in drafters:
            if reason := _reason_to_keep(name, users, remaining):
                removal.notes.append(f"{name} is kept, since {reason}.")
            else:
                removal.repositories.append(repository)
    copies = [e for e in installed if e.name.lower() in targets and e.source != HUB_CACHE]
    removal.notes.extend(
        f"The copy in {copy.folder} belongs to {copy.source}, so delete it there."
        for copy in copies
    )
    if not removal.repositories:
        known = [*(each.name for each in packs), *(each.name for each in installed)]
        raise _nothing_to_delete(model, removal.notes, [] if pack else known)
    return removal


def _reason_to_keep(name: str, users: list[Pack], remaining: list[InstalledModel]) -> str | None:
    if any(each.name == name and each.is_runnable for each in remaining):
        return "it is also a whole model"
    on_disk = {each.name.lower() for each in remaining}
    for user in users:
        if target_ids(user) & on_disk:
            return f"{user.name} needs it too"
    return None


def _nothing_to_delete(model: str, notes: list[str], known: list[str]) -> ModelError:
    if model and Path(model).expanduser().exists():
        return ModelError(f"{model} is a folder or a file. `rm` takes a pack's name or a Hub id.")
    advice = " ".join(notes) or f"`mtplx models` lists what is.{suggestion(model, known)}"
    return ModelError(f"{model} is not in the Hub's cache. {advice}")
