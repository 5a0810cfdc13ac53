"""Settings from every source, and the files that they name. No weights are read until `load`."""

import logging
from dataclasses import asdict, replace
from importlib.metadata import version

import mlx.core as mx

from mtplx.cluster.communicator import Communicator
from mtplx.cluster.tensor_parallel import TensorParallelTarget
from mtplx.engine.drafting.registry import DRAFTERS
from mtplx.engine.grammar import translate
from mtplx.kernels.platform import Platform, select_platform, stock_platform
from mtplx.machine import Machine, this_machine
from mtplx.models import loader
from mtplx.models.files import hub
from mtplx.models.files.packs import default_pack, find_pack
from mtplx.models.locate import locate
from mtplx.paths import config_file
from mtplx.settings import sources
from mtplx.settings.config_file import read_config
from mtplx.settings.precedence import merge
from mtplx.settings.profiles import Profile
from mtplx.settings.resolve import ModelDefaults, check_drafters, resolve
from mtplx.settings.schema import GenerationSettings, ModelSettings
from mtplx.types import ClusterError, ConfigError, ModelError, OptionError, Options, Sampling

log = logging.getLogger(__name__)


class LoadConfig:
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
        self.files = locate(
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
            check_drafters(self.config.settings, DRAFTERS)
        except OptionError as error:
            raise ConfigError(str(error)) from None
        check_drafters(variables, DRAFTERS)
        check_drafters(given, DRAFTERS)
        return merge(ModelSettings, self.config.settings, variables, given)

    @property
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
        check_drafters(request, DRAFTERS)
        settings = merge(GenerationSettings, self.settings, request)
        options = resolve(settings, self.defaults, profile)
        for grammar in (options.grammar, settings.draft_grammar):
            if grammar:
                translate(grammar)  # raises if it is not valid
        return options

    def load(self, platform: Platform | None = None) -> loader.LoadedModel:
        """The weights; in a cluster, this rank's share."""
        platform = platform or select_platform()
        if self.settings.wire_memory and self.machine.metal:
            mx.set_wired_limit(self.machine.usable_memory)
        if self.communicator:
            return self._load_share(platform, self.communicator)
        return loader.load(self.files, platform, self.kv_bits)

    def _load_share(self, platform: Platform, communicator: Communicator) -> loader.LoadedModel:
        # Each rank would check our Metal kernels for itself, and might then round differently.
        if platform.kernels.names:
            platform = stock_platform()
        own = [self.files.checkpoint.revision, self.files.quantization, self.kv_bits]
        own += [platform.name, *map(version, ("mtplx", "mlx", "mlx-lm"))]
        for rank, theirs in enumerate(communicator.gather(own)):
            if theirs != own:
                raise ClusterError(
                    f"Ranks {communicator.rank} and {rank} differ in weights, settings or "
                    f"versions: {own} against {theirs}."
                )
        loaded = loader.load(self.files, platform, self.kv_bits, communicator.group)
        communicator.gather("loaded")
        if communicator.rank:
            return loaded
        return replace(loaded, target=TensorParallelTarget(loaded.target, communicator))
