"""The last stage of forging: fit a trained head to held-out answers, and score it on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mtplx.forge.origin import Origin
from mtplx.training import evaluate
from mtplx.training.copy_bonuses import refit_copy_bonuses
from mtplx.training.examples import ExampleSource
from mtplx.training.head import TrainableHead
from mtplx.training.teacher import Teacher


class Calibration(NamedTuple):
    """These are fields of the `ModelCard`."""

    held_out: int
    acceptance: dict[str, evaluate.Acceptance]
    confidence_scale: float
    draft_temperature: float


def calibrate_head(
    head: TrainableHead,
    origin: Origin,
    teacher: Teacher,
    held_out: Sequence[ExampleSource],
    draft_vocabulary: Any,
) -> Calibration:
    """This also changes the copy bonuses of `head`, so call it before the head is stored."""
    refit_copy_bonuses(head, teacher, held_out, draft_vocabulary)
    drafts = {
        name: evaluate.draft(version, teacher, held_out, draft_vocabulary)
        for name, version in origin.versions(head)
    }
    stored = drafts[origin.stored_version]
    scale = evaluate.calibrate(stored)
    return Calibration(
        held_out=len(held_out),
        acceptance={name: evaluate.acceptance(each) for name, each in drafts.items()},
        confidence_scale=scale,
        draft_temperature=evaluate.draft_temperature(stored, scale),
    )
