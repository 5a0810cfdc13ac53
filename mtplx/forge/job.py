"""One forge job: generate answers, train, evaluate and write a pack, within a budget."""

import functools
import hashlib
import math
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mtplx.forge import prompts, sources
from mtplx.forge.answers import DataGenerator
from mtplx.forge.calibration import calibrate_head
from mtplx.forge.origin import NewHead, check_can_forge, continues_head, origin_for
from mtplx.forge.pack import ModelCard, write_pack
from mtplx.forge.start import fit_input_matrices
from mtplx.forge.work import TokenBudget, Work, claim
from mtplx.load_config import LoadConfig
from mtplx.model import Model
from mtplx.training.examples import (
    Example,
    StoredExample,
    add_shard,
    stored_in,
    tokens_by_frequency,
)
from mtplx.training.teacher import Teacher
from mtplx.training.train import Trainer
from mtplx.tuning.prompts import Prompt
from mtplx.types import OptionError

ANSWER_SHARE = 0.58  # of the time budget; the rest allows about two epochs of training
REGRESSION_SHARE, MAX_REGRESSION_SECONDS = 0.08, 60  # of the time for training
SAVE_SECONDS, MAX_SHARD_BYTES = 20, 2**28
EVALUATION_COST = 4  # the time to evaluate one row, as a multiple of the time to train on one
MAX_PROMPTS_WITHOUT_DATA = 200
SPARE_SHARE = 0.02  # of the time, for imports before the clock starts and a slow evaluation
REGRESSION_TOKENS = 200_000  # under a budget in tokens
STORED_PER_ANSWER_TOKEN = 1.4  # prompts are stored too
# The share of prompts that are made from sources. The default sources are all about programming, so
# they leave more to the templates.
NAMED_SOURCE_SHARE, DEFAULT_SOURCE_SHARE = 0.8, 0.4

Report = Callable[[str, float], None]  # takes a status line and the fraction of the work done


def forge(
    load_config: LoadConfig,
    out: Path,
    budget: float | TokenBudget,
    user_prompts: Sequence[Prompt],
    keep_work: bool,
    report: Report,
    folders: Sequence[Path] = (),
) -> ModelCard:
    """Forge a head into the folder `out`, resuming any unfinished work there.

    `budget` is in minutes unless it is a `TokenBudget`. The model answers `user_prompts` if there
    are any, and otherwise tasks made from `folders` or from the default sources.
    """
    started, checkpoint = time.monotonic(), load_config.files.checkpoint
    check_can_forge(load_config)
    made_from = (
        checkpoint.revision,
        load_config.files.quantization,
        [prompt.content for prompt in user_prompts],
        *map(str, folders),
        *([load_config.files.head_revision] if continues_head(load_config) else []),
    )
    with claim(out, hashlib.sha256(repr(made_from).encode()).hexdigest(), started) as work:
        run = ForgeRun(Model(load_config), work, report)
        make_prompts = functools.partial(_prompts, run.model, work, user_prompts, folders)
        if isinstance(budget, TokenBudget):
            trained = run.within_tokens(make_prompts, budget)
        else:
            trained = run.within_seconds(make_prompts, 60 * budget)
        card = run.evaluate_and_write(trained, out, _describe_prompts(work, user_prompts))
        if not keep_work:
            shutil.rmtree(work.folder)
    return card


def _prompts(
    model: Model, work: Work, user_prompts: Sequence[Prompt], folders: Sequence[Path]
) -> prompts.Prompts:
    if user_prompts:
        return prompts.from_user(model, user_prompts)
    prompts.check_chat_template(model)
    # The passages are stored with the work, so that later edits to the files do not change the job.
    if not work.sources.exists():
        found = sources.read_sources(folders)
        work.save_progress()
        sources.save(found, work.sources)
    share = NAMED_SOURCE_SHARE if folders else DEFAULT_SOURCE_SHARE
    return prompts.GeneratedPrompts(model, sources.load(work.sources), share)


def _describe_prompts(work: Work, user_prompts: Sequence[Prompt]) -> str:
    if user_prompts:
        return "your prompts"
    if work.sources.exists() and (used := sources.load(work.sources)):
        return f"built-in prompts and tasks made from {sources.describe(used)}"
    return "built-in prompts"


def _training_tokens(examples: Sequence[StoredExample | Example]) -> int:
    return sum(len(e.tokens) - e.prompt_length - 1 for e in examples if not e.held_out)


def _first_answers(stored: list[StoredExample], tokens: float) -> list[StoredExample]:
    """The fewest answers that hold `tokens` training tokens and a held-out answer, or else all."""
    has_held_out = False
    for count, example in enumerate(stored, start=1):
        tokens -= _training_tokens([example])
        has_held_out |= example.held_out
        if tokens <= 0 and has_held_out:
            return stored[:count]
    return stored


class Training(NamedTuple):
    trainer: Trainer
    examples: list[StoredExample]
    held_out: list[StoredExample]
    frequent_ids: Any  # all token ids, with the most frequent first


class ForgeRun:
    """The stages of a forge job."""

    def __init__(self, model: Model, work: Work, report: Report) -> None:
        self.model, self._work, self._report = model, work, report
        self._teacher, self._origin = Teacher.of(model.loaded), origin_for(model)
        self._seconds: float | None = None  # the time budget over all runs, if there is one
        self._share_done = 0.0  # of the current stage, under a budget in tokens

    def _report_progress(self, what: str) -> None:
        if self._seconds is None:
            self._report(f"{what}; {self._share_done:.0%} done", self._share_done)
            return
        left = max(0, self._seconds - self._work.spent) / 60
        self._report(f"{what}; {left:.1f} minutes left", min(1, self._work.spent / self._seconds))

    def within_seconds(
        self, make_prompts: Callable[[], prompts.Prompts], seconds: float
    ) -> Training:
        """Generate and train, in a time budget that covers all runs."""
        self._work.check_is_timed()
        self._seconds = seconds
        if end := self._work.answer_until(ANSWER_SHARE * seconds):
            self._answer(make_prompts(), end=end)
        training = self._new_training(list(stored_in(self._work.folder)))
        self._train_until(training, (1 - SPARE_SHARE) * seconds)
        return training

    def within_tokens(
        self, make_prompts: Callable[[], prompts.Prompts], budget: TokenBudget
    ) -> Training:
        """Generate the answers that are missing, and train on the first `budget.tokens` tokens."""
        work, stored = self._work, list(stored_in(self._work.folder))
        has_both_splits = len({e.held_out for e in stored}) == 2
        has_enough = has_both_splits and _training_tokens(stored) >= budget.tokens
        if budget.generates and not has_enough:
            self._answer(make_prompts(), wanted=budget.tokens)
            stored = list(stored_in(work.folder))
        elif not has_both_splits:
            raise OptionError(f"{work.folder} has too few answers to train on. Omit --train-now.")
        training = self._new_training(_first_answers(stored, budget.tokens))
        self._train_epochs(training, budget.epochs)
        return training

    def _answer(
        self, source: prompts.Prompts, end: float = math.inf, wanted: float = math.inf
    ) -> None:
        """Generate answers until `end` seconds are spent, or `wanted` training tokens are stored.

        It goes on past that only until there is both a training example and a held-out one.
        """
        work, done = self._work, list(stored_in(self._work.folder))
        splits, tokens, count = {e.held_out for e in done}, _training_tokens(done), len(done)
        generator = DataGenerator(
            self.model, self._origin.aux_layers, source, count + work.dropped, wanted - tokens
        )
        to_store = min(
            (end - work.spent) * generator.tok_s, (wanted - tokens) * STORED_PER_ANSWER_TOKEN
        )
        work.check_disk_space(max(0, to_store) * generator.token_bytes + self._origin.disk_bytes)
        if wanted < math.inf:
            work.use_token_budget()
        while True:
            self._share_done = min(1, tokens / wanted)
            self._report_progress(f"Answering prompts, {tokens:,} tokens so far")
            if (work.spent >= end or tokens >= wanted) and len(splits) == 2:
                return
            if len(splits) < 2 and generator.num_returned > MAX_PROMPTS_WITHOUT_DATA:
                raise OptionError("The model's answers are too short to learn from.")
            if shard := self._next_shard(generator, end, max(1, wanted - tokens)):
                add_shard(work.folder, shard)
                count, tokens = count + len(shard), tokens + _training_tokens(shard)
                splits |= {e.held_out for e in shard}
                work.save_progress(dropped=generator.num_returned - count)

    def _next_shard(self, generator: DataGenerator, end: float, wanted: float) -> list[Example]:
        work, shard = self._work, list[Example]()
        until = work.spent + min(SAVE_SECONDS, max(end - work.spent, 1))
        while work.spent < until and sum(e.states.nbytes for e in shard) < MAX_SHARD_BYTES:
            shard += generator.step()
            if _training_tokens(shard) >= wanted:
                break
        return shard + generator.finish() if work.spent >= end else shard

    def _new_training(self, stored: list[StoredExample]) -> Training:
        examples = [example for example in stored if not example.held_out]
        held_out = [example for example in stored if example.held_out]
        frequent_ids = tokens_by_frequency(examples, self.model.loaded.vocabulary_size)
        head, recipe = self._origin.head(examples), self._origin.recipe
        trainer = Trainer(head, self._teacher, examples, frequent_ids, recipe)
        return Training(trainer, examples, held_out, frequent_ids)

    def evaluate_and_write(self, training: Training, out: Path, source: str) -> ModelCard:
        trainer, examples, held_out, frequent_ids = training
        loaded, origin = self.model.loaded, self._origin
        draft_vocabulary = origin.draft_vocabulary(frequent_ids)
        self._report_progress("Evaluating")
        calibration = calibrate_head(
            trainer.head, origin, self._teacher, held_out, draft_vocabulary
        )
        tokens = sum(e.rows for e in examples)
        card = ModelCard(
            trunk=self.model.files.pack.trunk(self.model.load_config.machine),
            prompts=source,
            answers=len(examples),
            tokens=tokens,
            passes=trainer.rows / tokens,
            minutes=self._work.spent / 60,
            machine=f"{self.model.load_config.machine} ({loaded.platform.description})",
            **calibration._asdict(),
        )
        write_pack(out, self.model, origin.file(trainer.head, draft_vocabulary), card)
        return card

    def _restore_or_fit(
        self, trainer: Trainer, examples: list[StoredExample], seconds: float
    ) -> None:
        if self._work.checkpoint.exists():
            trainer.restore(mx.load(str(self._work.checkpoint)))  # type: ignore[arg-type]
        elif isinstance(self._origin, NewHead):
            self._report_progress("Fitting the head's initial weights")
            fit_input_matrices(trainer.head.module, self._teacher, examples, seconds)

    def _save_and_report(self, trainer: Trainer, began: float, agreements: list[float]) -> None:
        self._work.save_checkpoint(trainer.state(), began)
        agreed = sum(agreements) / len(agreements)
        self._report_progress(f"Training, step {trainer.steps}: first drafts agree {agreed:.0%}")

    def _train_epochs(self, training: Training, epochs: float) -> None:
        """Train for `epochs`, from the checkpoint only if it is of the same data and epochs."""
        work, trainer, tokens = self._work, training.trainer, _training_tokens(training.examples)
        work.begin_schedule(tokens, epochs)
        self._share_done = 0.0
        fitted = training.examples[: max(1, len(training.examples) * REGRESSION_TOKENS // tokens)]
        self._restore_or_fit(trainer, fitted, math.inf)
        began = saved = work.spent
        agreements = []
        while trainer.rows < epochs * tokens:
            self._share_done = trainer.rows / (epochs * tokens)
            agreements.append(trainer.step(self._share_done))
            if work.spent - saved > SAVE_SECONDS:
                self._save_and_report(trainer, began, agreements)
                saved, agreements = work.spent, []
        work.save_checkpoint(trainer.state(), began)
        self._share_done = 1.0

    def _train_until(self, training: Training, end: float) -> None:
        """Train until just enough time is left before `end` to evaluate, saving checkpoints."""
        work, trainer = self._work, training.trainer
        held_out_rows = sum(e.rows for e in training.held_out)
        seconds = min(MAX_REGRESSION_SECONDS, REGRESSION_SHARE * (end - work.spent))
        self._restore_or_fit(trainer, training.examples, seconds)
        began = work.trained_from or work.spent
        saved, agreements, reserved_seconds, row_seconds = work.spent, [], 0.0, math.inf
        while (now := work.spent) < end - reserved_seconds:
            rows = trainer.rows
            agreements.append(trainer.step((now - began) / (end - reserved_seconds - began)))
            step = work.spent - now
            row_seconds = min(row_seconds, step / (trainer.rows - rows))
            reserved_seconds = step + row_seconds * EVALUATION_COST * held_out_rows
            if work.spent - saved > SAVE_SECONDS:
                self._save_and_report(trainer, began, agreements)
                saved, agreements = work.spent, []
        work.save_checkpoint(trainer.state(), began)
