"""A loaded model with its settings: the Python API, and what every command works through."""

import gc
import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import mlx.core as mx

from mtplx.cluster.communicator import Communicator
from mtplx.cluster.tensor_parallel import TensorParallelTarget
from mtplx.engine.caching.budget import plan_budget
from mtplx.engine.caching.disk import DiskStore
from mtplx.engine.caching.prefix_cache import PrefixCache
from mtplx.engine.drafting.policy import DraftPolicy
from mtplx.engine.grammar import translate
from mtplx.engine.round.engine import Engine
from mtplx.kernels import select_backend
from mtplx.kernels.stock import StockBackend
from mtplx.machine import GIB, Machine, this_machine
from mtplx.models import loader
from mtplx.models.files import hub
from mtplx.models.files.packs import default_pack, find_pack
from mtplx.models.target import Target
from mtplx.paths import cache_folder, config_file
from mtplx.settings import sources
from mtplx.settings.config_file import read_config
from mtplx.settings.precedence import merge
from mtplx.settings.profiles import Profile, Setup
from mtplx.settings.resolve import ModelDefaults, check_drafters, resolve
from mtplx.settings.schema import GenerationSettings, ModelSettings
from mtplx.stats import Piece, Result
from mtplx.types import (
    DFLASH,
    MTP,
    NGRAM,
    SIMPLE,
    ClusterError,
    ConfigError,
    Message,
    ModelError,
    OptionError,
    Options,
    Sampling,
)

log = logging.getLogger(__name__)

Prompt = str | Sequence[Message] | Sequence[int]

DRAFTER_NAMES = (MTP, NGRAM, SIMPLE, DFLASH)


class LoadConfig:
    """Settings from every source, and the files that they name. No weights are read yet."""

    def __init__(
        self,
        given: ModelSettings,
        must_fit: bool = True,
        download: bool = True,
        communicator: Communicator | None = None,
    ) -> None:
        self.config, self.machine = read_config(config_file()), this_machine()
        self.communicator, self.cluster = communicator, ""
        if communicator:  # all ranks go by the smallest, so that they choose alike
            machines = [Machine(**each) for each in communicator.gather(asdict(self.machine))]
            usable = min(machine.usable_memory for machine in machines)
            self.machine = replace(
                machines[0], usable_memory=usable, rank=communicator.rank, ranks=communicator.size
            )
            self.cluster = "; ".join([communicator.transport, *map(str, machines)])
        self.settings = settings = self._merge_sources(given)
        pack = find_pack(settings.model) if settings.model else default_pack(self.machine)
        if not download and not hub.find_local(pack.trunk(self.machine)):
            raise ModelError(f"{pack.name} is not on this machine. `mtplx pull` downloads it.")
        if not settings.model and self.machine.metal:
            size = pack.file.download_gb
            log.info(
                "Using %s, the best fit for %s (a %s GB download)", pack.name, self.machine, size
            )
        self.files = loader.locate(
            pack,
            self.machine,
            settings.head,
            settings.quantize,
            settings.trust_remote_code,
            must_fit,
        )
        longest = self.files.context_window
        if settings.context_window and settings.context_window > longest:
            raise OptionError(f"The context window of {pack.name} is at most {longest} tokens.")
        self.kv_bits = settings.kv_bits

    def _merge_sources(self, given: ModelSettings) -> ModelSettings:
        """`given` over the variables over the config file, with the drafters' names checked."""
        variables = sources.from_variables(ModelSettings)
        try:
            check_drafters(self.config.settings, DRAFTER_NAMES)
        except OptionError as error:
            raise ConfigError(str(error)) from None
        check_drafters(variables, DRAFTER_NAMES)
        check_drafters(given, DRAFTER_NAMES)
        return merge(ModelSettings, self.config.settings, variables, given)

    @cached_property
    def defaults(self) -> ModelDefaults:
        files = self.files
        return ModelDefaults(
            name=files.pack.name,
            sampling=Sampling(**files.sampling),
            head_kind=files.head_kind,
            why_no_head="" if files.head_kind else files.no_head(),
            depth_default=files.depth_default,
            depth_max=files.depth_max,
            draft_temperature=files.pack.file.draft_temperature,
        )

    def options(self, request: GenerationSettings, profile: Profile | None) -> Options:
        """One generation's options: the request's settings over those of the model."""
        check_drafters(request, DRAFTER_NAMES)
        settings = merge(GenerationSettings, self.settings, request)
        options = resolve(settings, self.defaults, profile)
        for grammar in (options.grammar, settings.draft_grammar):
            if grammar:
                translate(grammar)  # raises if it is not valid
        return options

    def load(self) -> loader.LoadedModel:
        """The weights; in a cluster, this rank's share."""
        backend, communicator = select_backend(), self.communicator
        if self.settings.wire_memory and self.machine.metal:
            mx.set_wired_limit(self.machine.usable_memory)
        if not communicator:
            return loader.load(self.files, backend, self.kv_bits)
        if backend.on_gpu:  # each rank would judge our kernels for itself, and round differently
            backend = StockBackend()
        own = [self.files.checkpoint.revision, self.files.quantization, self.kv_bits]
        own += [backend.name, *map(version, ("mtplx", "mlx", "mlx-lm"))]
        for rank, theirs in enumerate(communicator.gather(own)):
            if theirs != own:
                raise ClusterError(
                    f"Ranks {communicator.rank} and {rank} differ in weights, settings or "
                    f"versions: {own} against {theirs}."
                )
        loaded = loader.load(self.files, backend, self.kv_bits, communicator.group)
        communicator.gather("loaded")
        return (
            loaded
            if communicator.rank
            else replace(loaded, target=TensorParallelTarget(loaded.target, communicator))
        )


class Model:
    """Made by `mtplx.load`. Keyword arguments are the command line's options, with underscores."""

    def __init__(self, load_config: LoadConfig) -> None:
        self.load_config, self.files = load_config, load_config.files
        self.settings, self.defaults = load_config.settings, load_config.defaults
        self.name = load_config.files.pack.name
        load_config.options(GenerationSettings(), None)  # refuses bad settings before the slow part
        self.loaded = load_config.load()
        backend, kv_bits = self.loaded.backend, load_config.kv_bits
        self.budget = plan_budget(self.loaded, load_config.machine, self.settings.memory_budget)
        self.context_window = self.budget.context_window(
            load_config.files.context_window, self.settings.context_window
        )
        self.setup = Setup(
            model=self.name,
            chip=load_config.machine.chip,
            memory_gb=round(load_config.machine.memory / GIB),
            quantization=load_config.files.quantization
            + (f", {kv_bits}-bit cache" if kv_bits else ""),
            head=load_config.files.head_revision,
            kernels=backend.description,
            revision=load_config.files.checkpoint.revision,
            mlx=version("mlx"),
            cluster=load_config.cluster,
        )
        self.profile = load_config.config.profile_for(self.setup)
        slower = self.profile.slower_kernels if self.profile else None
        backend.choose_kernels(slower, self.settings.spec_pin)
        self.engine = self.new_engine()
        if self.loaded.target.new_cache().resumable:
            self.engine.prefixes = PrefixCache(self.budget, self.loaded.tokenizer)
        self._lock = threading.Lock()

    def new_engine(self) -> Engine:
        """An engine over the same weights that has learnt nothing from earlier rounds."""
        policy = DraftPolicy(self.profile.cost_shares if self.profile else None)
        return Engine(self.loaded, self.context_window, policy)

    def cache_on_disk(self, capacity: int) -> None:
        """Back the prefix cache with up to `capacity` bytes of files."""
        setup, folder = self.setup, cache_folder() / "prefixes"
        made_by = (
            setup.revision,
            setup.head,
            setup.quantization,
            self.loaded.backend.name,
            setup.mlx,
        )
        try:
            if (
                self.engine.prefixes and not self.load_config.communicator
            ):  # each rank has a share of a prefix
                self.engine.prefixes.attach(
                    DiskStore(folder, repr((*made_by, version("mtplx"))), capacity)
                )
        except OSError as error:
            log.warning("Prompts will not be cached on disk: %s", error)

    def unload(self) -> None:
        """Free the weights and cached prefixes. Requests can still be prepared; see `reload`."""
        self.loaded = replace(self.loaded, target=Target(None, []), head=None)
        self.engine.use(self.loaded)
        if self.engine.prefixes:
            self.engine.prefixes.shrink(0)
        gc.collect()
        self.loaded.backend.release_memory()

    def reload(self) -> None:
        loaded = loader.load(self.files, self.loaded.backend, self.load_config.kv_bits)
        self.loaded = replace(loaded, tokenizer=self.loaded.tokenizer)
        self.engine.use(self.loaded)
        if self.engine.prefixes:
            self.engine.prefixes.shrink(self.budget.caches)

    def advice(self) -> str | None:
        """What the user should know about the drafts that they will get."""
        speculation = self.options().speculation
        if not self.files.head_kind:
            drafting = "Drafts come from the context only." if speculation.sources else ""
            return f"{self.files.no_head()} {drafting}".strip()
        if self.profile or speculation.steering == "fixed":
            return None
        changed = self.load_config.config.stale_because(self.setup)
        state = (
            f"'s tuning is stale ({', '.join(changed)} changed)"
            if changed
            else " is not tuned here"
        )
        depth = "depths up to" if speculation.steering == "live" else "depth"
        return f"{self.name}{state}; using {depth} {speculation.depth}. Run `mtplx tune`."

    def options(self, **overrides: Any) -> Options:
        return self.options_for(sources.parse(GenerationSettings, overrides))

    def options_for(self, request: GenerationSettings) -> Options:
        return self.load_config.options(request, self.profile)

    def encode(self, prompt: Prompt, raw: bool = False) -> list[int]:
        """Text is a user's message unless `raw`; a list holds messages or token ids."""
        items: Any = prompt
        if isinstance(prompt, str) and raw:
            return self.loaded.tokenizer.encode(prompt, window=self.context_window)
        if not isinstance(prompt, str) and all(isinstance(item, int) for item in items):
            return list(items)
        return self.loaded.tokenizer.encode_chat(items, self.context_window)

    def stream(self, prompt: Prompt, *, raw: bool = False, **overrides: Any) -> Iterator[Piece]:
        """The reply, a round at a time. Read each stream on one thread."""
        return self._in_turn(self.engine.start(self.encode(prompt, raw), self.options(**overrides)))

    def _in_turn(self, sequence: Any) -> Iterator[Piece]:
        pieces = self.engine.stream(sequence)
        while True:
            with self._lock:
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    def generate(self, prompt: Prompt, *, raw: bool = False, **overrides: Any) -> Result:
        *_, last = self.stream(prompt, raw=raw, **overrides)
        assert last.result
        return last.result

    def summary(self, result: Result, options: Options) -> str:
        """The line that follows each generation. `mtplx report` reads it back."""
        stats = result.stats
        return (
            f"{stats} | {stats.decode_tok_s:.1f} tok/s ({stats.decode_tokens} in "
            f"{stats.decode_s:.3f} s) | {stats.drafting_rounds} drafts | first token "
            f"{stats.ttft_s:.2f} s | model={self.name!r} {options.speculation};"
        )
