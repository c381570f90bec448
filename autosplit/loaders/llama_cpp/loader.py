"""llama.cpp as a `Loader`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from autosplit.common.errors import OptionError, Unsupported
from autosplit.common.text import listed
from autosplit.hardware.machine import CUDA
from autosplit.loaders.contract.cost import Component, Cost
from autosplit.loaders.contract.layout import CPU, Block, Device, Layout, Placement, runs
from autosplit.loaders.contract.loader import AnyLoader, CannotPlan, Launch, Loader, MovedPart, Notes, Variants
from autosplit.loaders.contract.settings import Target
from autosplit.loaders.contract.sharing import Sharing
from autosplit.loaders.contract.speed import Reads
from autosplit.loaders.llama_cpp import INFO, PROGRAM_OPTION, cache_types, launch, offloading, support
from autosplit.loaders.llama_cpp.asking.unprinted import conversion_bytes
from autosplit.loaders.llama_cpp.calculated import CalculatedCosts
from autosplit.loaders.llama_cpp.cost import GgufCosts
from autosplit.loaders.llama_cpp.devices import VULKAN, Devices
from autosplit.loaders.llama_cpp.encoding import Shares
from autosplit.loaders.llama_cpp.graph.model import ModelGraphs
from autosplit.loaders.llama_cpp.model import GgufModel
from autosplit.loaders.llama_cpp.overrides import NO_PIPELINING
from autosplit.loaders.llama_cpp.reads import reads_for_a_token
from autosplit.loaders.llama_cpp.releases import release_of
from autosplit.loaders.llama_cpp.settings import LlamaCppSettings
from autosplit.loaders.llama_cpp.vulkan import CostsWithVulkan
from autosplit.loaders.software import version_of
from autosplit.profiler.model import describe_model
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources.headers import Headers

if TYPE_CHECKING:  # these are imported on demand, because most plans ask nothing
    from autosplit.loaders.llama_cpp.asking.asked import AskedModel
    from autosplit.loaders.llama_cpp.asking.confirming import Confirmation
    from autosplit.loaders.llama_cpp.asking.program import Program
    from autosplit.loaders.llama_cpp.tensor.mode import TensorMode

_MOST_PROJECTORS_NAMED = 3
_ASKED_FOR_REMOTE_CARDS = (
    "A card in this machine answered for the remote ones, whose working memory can be a third larger. "
    "If a remote card is nearly full, give it a --reserve."
)


class LlamaCpp(Loader[LlamaCppSettings]):
    info, settings_type = INFO, LlamaCppSettings
    can_reexamine = True

    def __init__(self, model: ModelSpec, target: Target) -> None:
        super().__init__(model, target)
        support.check_weight_types(model.headers)
        self._program = self._known_program()
        self._release, self._devices = release_of(self.version), Devices(target.cards)
        self._gguf = GgufModel(model, len(target.cards), self._devices.buffers, self._devices.remote)
        reason = support.why_not_calculated(model, self._release) or self._graphs.unknown_part(self._gguf)
        self._asked = self._asked_model(reason) if reason else None
        self._confirmation = self._new_confirmation(self._program) if self._program and not reason else None
        self.basis, self.can_ask = "asked" if reason else "calculated", bool(reason or self._program)
        self._heads_without_flash = support.heads_without_flash(model)
        self.blocks = [*(Block("layer", layer.index, layer.matrix_parameters) for layer in model.layers), Block("head")]
        self.default_context = model.dimensions.max_context or 4096

    def check(self, settings: LlamaCppSettings) -> None:
        if self._asked and settings.mtp:
            raise CannotPlan(f"{self._asked.why}, and cannot ask llama.cpp about --mtp. Leave that out.")
        support.check_settings(self.model, settings, self._release, flash=self._uses_flash(settings))
        self._gguf.weights(settings)  # reads the overrides
        if self._asked:
            self._asked.check(settings, flash=self._uses_flash(settings))

    def extra_overhead(self, card: int, settings: LlamaCppSettings) -> Mapping[str, int]:
        if self.target.cards[card].backend not in (CUDA, VULKAN, None):
            return {"a matrix that its backend converts to FP16": conversion_bytes(self._gguf, settings.chunk)}
        return self._tensor_mode.margins(settings) if settings.tensor_parallel else {}

    def card_flags(self, settings: LlamaCppSettings, used: Collection[int]) -> Sequence[str]:
        return self._devices.flags({*used, *self._gguf.weights(settings).named_cards})

    def cost_models(self, settings: LlamaCppSettings) -> list[GgufCosts]:
        flash = self._uses_flash(settings)
        if self._asked:
            from autosplit.loaders.llama_cpp.asking.asked import AskedCosts

            return [AskedCosts(self._asked, settings, flash=flash)]
        if self._release.has_lean_graph and self._confirmation:
            from autosplit.loaders.llama_cpp.asking.confirming import ConfirmedCosts

            costs = ConfirmedCosts(self._gguf, self._graphs, settings, flash=flash)
            costs.excess, costs.on_vulkan = self._confirmation.excess, self._devices.on_vulkan
            return [costs]
        if self._release.has_lean_graph and self._devices.on_vulkan:
            with_vulkan = CostsWithVulkan(self._gguf, self._graphs, settings, flash=flash)
            with_vulkan.on_vulkan = self._devices.on_vulkan
            return [with_vulkan]
        if self._release.has_lean_graph:
            return [CalculatedCosts(self._gguf, self._graphs, settings, flash=flash)]
        from autosplit.loaders.llama_cpp.build_7880.cost import Build7880Costs

        return [Build7880Costs(self._gguf, settings, flash=flash)]

    def confirm(self, cases: Sequence[tuple[LlamaCppSettings, Placement]]) -> bool:
        if self._asked:
            return self._asked.confirm([(each, self._uses_flash(each), placement) for each, placement in cases])
        if not (self._confirmation and self._confirmation.is_possible):
            return False
        askable = self._confirmation.askable
        return self._confirmation.confirm([(self.cost_models(askable(each))[0], where) for each, where in cases])

    def reexamine(self, settings: LlamaCppSettings, placement: Placement) -> bool:
        (costs,) = self.cost_models(settings)
        if not isinstance(costs, CalculatedCosts) or self._graphs.replays_whole_prompts:
            return False
        cards = (Device.of(ordinal, card) for ordinal, card in enumerate(self.target.cards))
        on_cards = runs(placement, costs.weights.first_on_cards)
        self._graphs.replays_whole_prompts = any(map(costs.packs_worse_within_a_prompt, cards, on_cards))
        return self._graphs.replays_whole_prompts

    def companion_file(self, role: str) -> str:
        if not self.model.headers.projectors:
            raise OptionError(
                f"No projector lies beside {self.model.name}. A GGUF model's vision tower is a file of its own.",
                "Name it with --mmproj, or leave --vision out.",
            )
        return self.model.headers.projectors[0]

    def companion(self, role: str, headers: Headers) -> AnyLoader:
        from autosplit.loaders.llama_cpp.companions import Draft, Projector
        from autosplit.profiler.model.projector import describe_projector

        if role == "vision":
            support.check_weight_types(headers)
            return Projector(self.model, describe_projector(headers), self.target)
        if (draft := describe_model(headers)).format != "gguf":
            raise Unsupported(f"llama.cpp reads only GGUF weights, and {draft.name} is {draft.format_label}.")
        try:
            return Draft(LlamaCpp(draft, self.target), self.target)
        except CannotPlan:
            raise
        except Unsupported as reason:
            raise Unsupported(f"{draft.name} cannot be planned as a draft: {reason}.") from None

    def encoding(self, settings: LlamaCppSettings, components: Sequence[Component] = ()) -> Shares:
        return Shares(self._on_cards(settings))

    def sharing(self, settings: LlamaCppSettings, components: Sequence[Component] = ()) -> Sharing:
        if not self._devices.are_usual:
            raise Unsupported("autosplit has its figures only for NVIDIA's cards in one machine")
        if self._asked:
            raise Unsupported("llama.cpp does not report each card's buffers in this mode, so it cannot be asked")
        return self._tensor_mode.sharing(settings, flash=self._uses_flash(settings))

    def leanest(self, settings: LlamaCppSettings) -> LlamaCppSettings:
        can_turn_off = settings.pipelining and self._may_override(settings) and not settings.tensor_parallel
        return replace(settings, pipelining=False) if can_turn_off else settings

    def offloads(self, settings: LlamaCppSettings, free: Collection[str]) -> list[LlamaCppSettings]:
        return offloading.offloads(self._gguf, settings, free)

    def offload_starts(self, settings: LlamaCppSettings, free: Collection[str]) -> list[LlamaCppSettings]:
        has_replay = self._release.has_lean_graph and self.basis == "calculated"
        return offloading.with_first_experts_kept(self._gguf, settings) if has_replay and "cpu_moe" in free else []

    def parts_in_ram(self, settings: LlamaCppSettings, block: int) -> list[MovedPart]:
        return offloading.parts_in_ram(self._gguf, settings, block) if self._may_override(settings) else []

    def parts_from_ram(self, settings: LlamaCppSettings, card: int) -> list[MovedPart]:
        return offloading.parts_from_ram(self._gguf, settings, card) if self._may_override(settings) else []

    def variants(self, settings: LlamaCppSettings) -> Variants:
        ways = [self.offloads(settings, {"gpu_layers"})]
        if support.has_experts(self.model) and settings.build.takes_overrides:
            ways.insert(0, self.offloads(settings, {"cpu_moe", "gpu_layers"}))
        on_cards = self._gguf.weights(settings).of_run(self._on_cards(settings))
        if self._asked and on_cards > sum(card.total_bytes for card in self.target.cards):
            # Only offloading can help, and each other variant would take questions.
            return super().variants(settings)._replace(chunks=[], caches=[], offloads=ways)
        caches = cache_types.smaller_than(settings.cache)
        flash = self._uses_flash(settings)
        return (
            super()
            .variants(settings)
            ._replace(
                caches=[
                    replace(settings, cache=each)
                    for each in caches
                    if not support.cache_problem(self.model, each, flash=flash)
                ],
                offloads=ways,
            )
        )

    def reads(self, settings: LlamaCppSettings, layout: Layout, depth: int) -> Mapping[Device, Reads]:
        """Of a model that is asked about, we do not know what a token reads. Attention on the CPU has no deep runs."""
        if self._asked or (depth and self._gguf.weights(settings).first_on_cards):
            return {}
        return reads_for_a_token(self._gguf, settings, layout, depth)

    def in_ram(self, settings: LlamaCppSettings) -> str:
        return offloading.in_ram_in_words(self._gguf, settings)

    def launch(self, settings: LlamaCppSettings, split: str) -> Launch:
        is_turned_off, prompt_cache = self._turns_pipelining_off(settings), self._prompt_cache(settings)
        cpu_moe = min(settings.cpu_moe, len(self.model.layers))
        settings = replace(settings, gpu_layers=len(self._on_cards(settings)), cpu_moe=cpu_moe)
        flags = launch.flags(settings, split, flash=self._uses_flash(settings), turns_pipelining_off=is_turned_off)
        server = self._program.server if self._program else []
        options = dict(zip(("server", "subcommand"), server, strict=False))
        return Launch(settings, [*flags, *prompt_cache.flags], adapter_options=options)

    def notes(self, settings: LlamaCppSettings, *, hosted: bool) -> Notes:
        warnings = []
        if settings.flash_attn is not False and self._heads_without_flash:
            warnings.append(f"llama.cpp has no flash attention for heads of {self._heads_without_flash}, so it is off.")
        if self._turns_pipelining_off(settings):
            warnings.append(
                f"This context leaves no room for pipeline parallelism, so -ot {NO_PIPELINING} turns it off, and "
                "prompts may be slower. Without that flag the server may abort."
            )
        if (projectors := self.model.headers.projectors) and not settings.vision and not hosted:
            names = listed(
                [each.replace("\\", "/").rpartition("/")[2] for each in projectors], most=_MOST_PROJECTORS_NAMED
            )
            warnings.append(
                f"A projector lies beside the model ({names}), and is not planned. "
                "If it is the model's own, --vision adds it."
            )
        if self.model.declared.rope_scaling and settings.context > self.default_context:
            warnings.append(
                f"Despite the file's RoPE scaling, llama-server caps each slot at {self.default_context:,} tokens. "
                f"Lift that with --override-kv {self.model.architecture}.context_length=int:{settings.context}."
            )
        if warning := self._prompt_cache(settings).warning:
            warnings.append(warning)
        basis = self._notes_on_basis(settings)
        return Notes([*basis.assumptions, *self._devices.assumptions()], [*warnings, *basis.warnings])

    def _notes_on_basis(self, settings: LlamaCppSettings) -> Notes:
        if self._asked:
            asked = f"{self._asked.why}, so it asked your llama.cpp for the buffers. Other builds can differ."
            return Notes([asked], [_ASKED_FOR_REMOTE_CARDS] if self._devices.remote else [])
        calculated = f"The buffers are calculated for llama.cpp's {self._release.checked_as}. Others can differ."
        confirmed = self._confirmation.notes() if self._confirmation else Notes()
        assumptions = [calculated, *confirmed.assumptions]
        if set(self._devices.backends) - {CUDA} and not (self._confirmation and self._confirmation.is_possible):
            assumptions.append(
                "The working memory is CUDA's figure until your llama.cpp is asked. "
                "Plan on the machine with these cards, and give --llama-cpp."
            )
        return Notes(assumptions, confirmed.warnings)

    def companion_notes(self, role: str, companion: AnyLoader, settings: LlamaCppSettings, *, hosted: bool) -> Notes:
        notes = companion.notes(settings, hosted=hosted)
        if (
            role == "draft"
            and settings.vision
            and companion.model.declared.position_axes < self.model.declared.position_axes
        ):
            warning = (
                f"llama-server will fail every request with an image, because {companion.name} has no image positions "
                "(M-RoPE). Use a draft of the model's own family, or leave the draft out."
            )
            return notes._replace(warnings=[*notes.warnings, warning])
        return notes

    @cached_property
    def _graphs(self) -> ModelGraphs:
        return ModelGraphs(self.model)

    @cached_property
    def _tensor_mode(self) -> TensorMode:
        from autosplit.loaders.llama_cpp.tensor.mode import TensorMode

        return TensorMode(self._gguf, self._graphs, self._release, self.target)

    def _known_program(self) -> Program | None:
        """The one that was named, listed the cards or is about to run. Its release counts, unless one is assumed."""
        given, software = self.target.programs.get(PROGRAM_OPTION), self.target.software
        if given is None and not (self.target.will_run or any(card.device for card in self.target.cards)):
            return None
        from autosplit.loaders.llama_cpp.asking.program import program_at, program_on_path

        program = program_on_path() if given is None else program_at(given)
        if program and INFO.package not in software.assumed and program.release:
            releases = {**software.releases, INFO.package: program.release}
            self.target = self.target._replace(software=replace(software, releases=releases))
        return program

    def _asked_model(self, reason: str) -> AskedModel:
        from autosplit.loaders.llama_cpp.asking.asked import AskedModel
        from autosplit.loaders.llama_cpp.asking.program import program_on_path
        from autosplit.loaders.llama_cpp.asking.questions import Questions

        if (program := self._program or program_on_path()) is None:
            raise CannotPlan(
                f"autosplit cannot plan {self.model.name} by itself: {reason}. It can ask your llama.cpp, which may "
                "well run the model. Put llama-server or llama-fit-params on PATH, or name it with --llama-cpp."
            )
        why = reason if reason.startswith("autosplit") else f"autosplit cannot calculate this file, as {reason}"
        release = release_of(version_of(program.release)) if program.release else self._release
        return AskedModel(self._gguf, Questions(program, self.model, self.target.cards), release, why)

    def _new_confirmation(self, program: Program) -> Confirmation:
        from autosplit.loaders.llama_cpp.asking.confirming import Confirmation
        from autosplit.loaders.llama_cpp.asking.questions import Questions

        cards = [Device.of(ordinal, card) for ordinal, card in enumerate(self.target.cards)]
        questions = Questions(program, self.model, self.target.cards)
        return Confirmation(questions, cards, is_old=not self._release.has_lean_graph)

    def _on_cards(self, settings: LlamaCppSettings) -> range:
        return range(self._gguf.weights(settings).first_on_cards, len(self.blocks))

    def _may_override(self, settings: LlamaCppSettings) -> bool:
        """Whether a plan may add tensor overrides of its own."""
        return self._release.has_lean_graph and settings.build.takes_overrides

    def _uses_flash(self, settings: LlamaCppSettings) -> bool:
        return settings.flash_attn is not False and not self._heads_without_flash

    def _turns_pipelining_off(self, settings: LlamaCppSettings) -> bool:
        """Whether llama.cpp would use it, and the plan does not."""
        if settings.tensor_parallel:
            return False
        return not settings.pipelining and self.cost_models(replace(settings, pipelining=True))[0].pipelined

    def _prompt_cache(self, settings: LlamaCppSettings) -> offloading.PromptCache:
        (costs,) = self.cost_models(settings)
        if not costs.weights.in_ram or (ram := self.target.available_ram()) is None:
            return offloading.PromptCache()
        return offloading.prompt_cache(costs, max(0, ram - (costs.cost(CPU, costs.in_ram) or Cost()).total))


LOADER = LlamaCpp
