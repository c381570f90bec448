"""The first step: read the model, the machine and the options into a `Request`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

from autosplit.api.budgets import budgets_from, policy_from, usual_overheads, with_remote_cards_last
from autosplit.api.hosted import ForHost, Hosted
from autosplit.api.machines import machine_for
from autosplit.api.profile_in_use import ProfileInUse
from autosplit.api.sampling import ASYNC_ALLOCATOR_MARGIN, sampling_bytes
from autosplit.common.errors import AutosplitError, OptionError, Unsupported, UnsupportedOption, without_options
from autosplit.common.progress import Progress
from autosplit.hardware.host import available_ram
from autosplit.hardware.machine import Card, Holding, Machine
from autosplit.hardware.measurements import Measurements
from autosplit.hardware.rpc_addresses import ServerUnusable
from autosplit.loaders import LOADERS, choose_loader, is_hf_variant, loader_named
from autosplit.loaders.contract.loader import AnyLoader
from autosplit.loaders.contract.settings import Settings, Target
from autosplit.loaders.software import Software, find_software
from autosplit.options import (
    LAYER_SPLIT_INSTEAD,
    OPTIONS,
    Options,
    PathLike,
    check_keywords,
    check_values,
    companions_in,
    flag_of,
    programs_in,
    settings_from,
    value_of,
)
from autosplit.profiler import read_model
from autosplit.profiler.model import describe_model
from autosplit.profiler.model.spec import ModelSpec
from autosplit.profiler.sources import read_headers
from autosplit.profiler.sources.places import models_inside
from autosplit.profiler.sources.quants import SeveralQuants
from autosplit.profiler.sources.source import NoWeights
from autosplit.solver.budget import CardBudget
from autosplit.solver.deployment import Deployment, Member
from autosplit.solver.planner import Planner


@dataclass(frozen=True)
class Request:
    options: Options  # with those of the profile
    machine: Machine
    measurements: Measurements
    planner: Planner
    settings: Settings  # with the loader's default context. `settings_at` gives another
    profile: ProfileInUse | None
    hosted: Hosted | None

    @property
    def loader(self) -> AnyLoader:
        return self.planner.loader

    @property
    def software(self) -> Software:
        return self.loader.target.software

    @property
    def model_max_context(self) -> int | None:
        return self.loader.model.max_context

    @property
    def asked_context(self) -> int | None:
        context: int | None = value_of(self.options, "context")
        return context

    @property
    def default_context(self) -> int:
        return min(self.settings.context, self.settings.cache_tokens or self.settings.context)

    @property
    def asked_settings(self) -> Settings:
        return self.settings_at(self.asked_context or self.default_context)

    def settings_at(self, context: int) -> Settings:
        """Raises for a context that the loader cannot run with any amount of memory."""
        settings = replace(self.settings, context=context)
        if settings.cache_tokens and context > settings.cache_tokens:
            raise AutosplitError(f"A context of {context:,} needs at least as many --cache-tokens. Raise that.")
        if context > (limit := self.planner.context_limit(settings)):
            chunks, fix = "", ""
            if self.planner.context_limit(replace(settings, chunk=2 * settings.chunk)) > limit:
                chunks, fix = f" with chunks of {settings.chunk}", ", or raise --chunk"
            raise OptionError(
                f"{self.loader.info.title} cannot run more than {limit:,} tokens of this model{chunks}, "
                "whatever the memory.",
                f"Lower --context{fix}.",
            )
        return settings

    def with_cards(self, cards: Sequence[Card]) -> Request:
        """The same cards, with other amounts of free memory."""
        budgets = [budget._replace(card=card) for budget, card in zip(self.planner.budgets, cards, strict=True)]
        return replace(self, machine=replace(self.machine, cards=tuple(cards)), planner=self.planner.changed(budgets))

    def with_open_contexts(self, now: Machine, pid: int, holdings: Mapping[int, Holding]) -> Request:
        """For a load into a process that already has CUDA contexts.

        They are missing from the free memory, and the overhead would count them a second time. What PyTorch holds
        there matters too, because some loaders' numbers cap the whole process.
        """
        if not now.live:
            return self
        cards, budgets = list(now.cards), list(self.planner.budgets)
        for index, budget in enumerate(self.planner.budgets):
            if holding := holdings.get(index):
                cards[index] = cards[index].without_context(pid, holding, budget.overhead)
                budgets[index] = budget._replace(already_reserved=holding.reserved)
        return replace(self, planner=self.planner.changed(budgets)).with_cards(cards)


def read_request(
    model: PathLike | ModelSpec | None,
    options: Options,
    *,
    machine: Machine | None = None,
    in_this_python: bool = False,
    hosted: Hosted | None = None,
    will_run: bool = False,
    for_host: ForHost | None = None,
) -> Request:
    """With `in_this_python`, the loader runs in this interpreter, whichever one a profile names.

    With `will_run`, a loader that is a program of its own is about to be started.
    """
    check_keywords(options)
    options = cast(Options, {name: value for name, value in options.items() if value is not None})
    progress = options.pop("progress", None)
    if (name := options.get("profile")) is None:
        if model is None:
            raise AutosplitError("Give a model (a folder, a weights file, a hub id or a snapshot), or a --profile.")
        return _read(model, options, machine, None, hosted, progress, will_run, for_host)

    profile = ProfileInUse.open(name)
    try:
        machine = machine or profile.machine(options, will_run=will_run or hosted is not None)
        options = profile.options(machine, only_about_cards=bool(hosted and hosted.has_settings)) | options
        if model is None:
            model, revision = profile.model()
            options["revision"] = options.get("revision") or revision
        if in_this_python:
            options.pop("python", None)
        return _read(model, options, machine, profile, hosted, progress, will_run, for_host)
    except AutosplitError as error:
        hint = f"The profile in use is {profile.path}. A model or an option given beside it overrides it."
        if isinstance(error, OptionError):
            raise type(error)(error.cause, f"{error.advice}\n{hint}") from None
        raise _same_kind(error)(f"{error}\n{hint}") from None


def _read(
    source: PathLike | ModelSpec,
    options: Options,
    machine: Machine | None,
    profile: ProfileInUse | None,
    hosted: Hosted | None,
    progress: Progress | None,
    will_run: bool,
    for_host: ForHost | None,
) -> Request:
    check_values(options)
    software = hosted.software if hosted else find_software(options.get("python"), options.get("assume"))
    named = options.get("loader")
    model = source if isinstance(source, ModelSpec) else _read_model(source, options, progress)
    if hosted and not model.has_vision:  # a host that asks for a vision tower goes on without one
        options.pop("vision", None)
    if for_host:
        options, hosted = for_host(model, options, software)
        named, software = options.get("loader"), hosted.software if hosted else software
    if value_of(options, "rpc") or (machine and machine != machine.local):
        _check_takes_servers(options, model)
    machine = machine or machine_for(options, any_maker=model.format == "gguf")
    stated_ram, roles = value_of(options, "ram"), companions_in(options)
    ram = cache(partial(available_ram, machine)) if stated_ram is None else lambda: stated_ram
    target = Target(software, machine.platform, machine.cards, ram, programs_in(options), will_run)._replace(
        context_is_open=options.get("context") is None, tensor_parallel=bool(value_of(options, "tensor_parallel"))
    )
    loader = choose_loader(model, named, target, [*roles])

    asked = settings_from(options, loader.info, loader.default_context)
    samples_on_first_card, from_host = (hosted.samples_on_first_card, hosted.settings) if hosted else (False, {})
    if is_hf_variant(named):
        if roles or asked.mtp:
            raise AutosplitError(f"{named} loads no draft and no vision tower. Use --loader {loader.info.name}.")
        samples_on_first_card, from_host = True, loader.info.hf_variant or {}
    settings = loader.settings(asked, from_host)
    loader.check(settings)
    measurements = Measurements(machine)
    overheads = partial(usual_overheads, loader, measurements=measurements)
    budgets = budgets_from(options, machine, overheads(settings))
    longest = settings.context if hosted and not for_host else model.max_context or settings.context
    context = value_of(options, "context") or longest
    budgets = _with_process_memory(budgets, loader, context, samples_on_first_card)
    budgets = _without_unusable_cards(budgets, loader, settings)
    if settings.mtp and "draft" in roles:
        raise AutosplitError(f"{loader.info.title} drafts with either a second model or MTP. Leave one of them out.")
    companions = tuple(
        _companion(name, options.get(name), loader, settings, hosted, progress) for name in roles.values()
    )
    for role in loader.own_components(settings):
        loader.component(role, settings)  # raises if there is no such part
        companions += (Member(role, loader, has_own_split=False),)
    deployment = Deployment(Member("main", loader), companions)
    if settings.tensor_parallel:
        _check_sharing(loader, settings)
    policy = with_remote_cards_last(policy_from(options, cards_differ=machine.cards_differ), options, machine)
    planner = Planner(deployment, budgets, policy, overheads if options.get("overhead") is None else None)
    return Request(options, machine, measurements, planner, settings, profile, hosted)


def prefers_gguf(options: Options) -> bool:
    """Where a place holds both GGUF and safetensors files."""
    named = options.get("loader")
    return "gguf" in loader_named(named).formats if named else False


def _read_model(source: PathLike, options: Options, progress: Progress | None) -> ModelSpec:
    revision, quant = options.get("revision"), options.get("quant")
    try:
        return read_model(source, revision, progress, gguf_first=prefers_gguf(options), quant=quant)
    except (SeveralQuants, NoWeights) as error:
        if isinstance(error, SeveralQuants) or len(models_inside(source, revision, error)) > 1:
            error.args = (f"{error} --quant picks one by its name, and `autosplit compare` shows what each gives.",)
        raise


def _check_takes_servers(options: Options, model: ModelSpec) -> None:
    """This comes before any server is asked."""
    able = next(info for info in LOADERS.values() if "rpc" in info.options)
    named = loader_named(options.get("loader") or able.name)
    if named is not able or model.format not in able.formats:
        what = named.title if named is not able else f"{model.name} ({model.format_label})"
        raise UnsupportedOption(
            f"RPC servers are for GGUF files in {able.title}, and not for {what}.", "Leave --rpc out."
        )
    if value_of(options, "tensor_parallel"):
        raise UnsupportedOption("autosplit does not plan tensor parallelism over --rpc.", LAYER_SPLIT_INSTEAD)


def _check_sharing(loader: AnyLoader, settings: Settings) -> None:
    if len(loader.target.cards) < 2:
        raise UnsupportedOption("Tensor parallelism needs two or more cards.", "Leave --tensor-parallel out.")
    try:
        loader.sharing(settings)
    except Unsupported as error:
        reason, title = str(error), loader.info.title
        who = (
            f"{title} cannot run {loader.name}"
            if reason.startswith("it")
            else f"autosplit cannot plan {loader.name} for {title}"
        )
        raise UnsupportedOption(f"{who} with tensor parallelism: {reason}.", LAYER_SPLIT_INSTEAD) from None


def _companion(
    option: str, value: object, main: AnyLoader, settings: Settings, hosted: Hosted | None, progress: Progress | None
) -> Member:
    """A model in files of its own is a member with its own split. Anything else is a part of the main model."""
    role, revision = cast(str, OPTIONS[option].role), None
    if not OPTIONS[option].kind.metavar:
        value, revision = main.companion_file(role), main.model.headers.revision
    if value is None:
        main.component(role, settings)  # raises if there is no such part
        return Member(role, main, has_own_split=False)
    own_settings = {"cpu_moe": 0, "tensor_parallel": False}  # it is whole on the cards, and split by layers if at all
    own_settings |= hosted.companion_settings.get(role, {}) if hosted else {}
    try:
        headers = read_headers(cast(PathLike, value), revision, progress, gguf_first=main.model.format == "gguf")
        loader = main.companion(role, headers) or choose_loader(describe_model(headers), main.info.name, main.target)
        member = Member(role, loader, own_settings=own_settings)
        loader.check(member.settings(settings))
    except AutosplitError as error:
        raise _same_kind(error)(f"{flag_of(option)}: {without_options(error)}") from None
    return member


def _same_kind(error: AutosplitError) -> type[AutosplitError]:
    return next((kind for kind in (Unsupported, ServerUnusable) if isinstance(error, kind)), AutosplitError)


def _without_unusable_cards(budgets: list[CardBudget], loader: AnyLoader, settings: Settings) -> list[CardBudget]:
    budgets = [each._replace(why_unusable=loader.why_unusable(card, settings)) for card, each in enumerate(budgets)]
    if all(budget.why_unusable for budget in budgets):
        first = budgets[0]
        raise Unsupported(f"{loader.info.title} cannot use GPU 0 ({first.card.name}): {first.why_unusable}.")
    return budgets


def _with_process_memory(
    budgets: list[CardBudget], loader: AnyLoader, context: int, samples_on_first_card: bool
) -> list[CardBudget]:
    """The budgets, less what the process allocates on the cards beside the models."""
    if loader.target.software.allocates_asynchronously and loader.info.uses_torch:
        budgets = [budget._replace(margin=ASYNC_ALLOCATOR_MARGIN) for budget in budgets]
    first, *others = budgets
    if samples_on_first_card:
        first = first._replace(host_work=sampling_bytes(loader.model.dimensions.vocabulary, context))
        first = first._replace(need_when_empty=first.overhead + first.beside_models)
    elif loader.info.opens_first_card:
        first = first._replace(need_when_empty=first.overhead)
    return [first, *others]
