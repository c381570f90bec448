"""text-generation-webui, from 2023 on. `load_model` finds its loader functions afresh for every load."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from autosplit.adapters import cuda
from autosplit.common.split_words import AUTO, is_blank, word_in
from autosplit.hosts.hook.session import Answer, Patches, Refused, Session, Unplanned, release_memory
from autosplit.hosts.hook.webui_apply import applied, replaced
from autosplit.hosts.hook.webui_llama import planned_arguments
from autosplit.hosts.hook.webui_loads import context_name, is_llama, is_planned, load_of

_PAGE, _API = "load_model_wrapper", "_load_model"  # the functions that unload in order to load


class WebUI:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._shared: Any = None
        self._given: str | None = None  # the word on the command line
        self._standing: str | None = None  # that, or else `auto` once any word has been used
        self._postponed: Callable[[], None] | None = None  # an unload
        self._unloader = ""  # the function that last asked for an unload
        self._reloading = False
        self._working: dict[str, Any] = {}  # the arguments of the model that is loaded
        self._working_name = ""
        self._context: int | None = None  # that it was planned for
        self._refusal: Refused | None = None

    def patches(self) -> Patches:
        return {
            "modules.shared": self._patch_arguments,
            "modules.models": self._patch_loading,
            "modules.models_settings": self._patch_model_menu,
            "modules.ui_model_menu": self._patch_page,
        }

    def _patch_arguments(self, shared: Any) -> None:
        self._shared = shared
        implied = self._session.launch["fit_context"] and is_blank(shared.args.gpu_split)
        word = word_in(shared.args.gpu_split) or word_in(getattr(shared.args, "tensor_split", None))
        self._given = self._standing = word or (AUTO if implied else None)
        if self._given:
            # It overlooks the spelling --gpu-split=auto, and its page starts with an empty box.
            getattr(shared, "provided_arguments", []).extend(["gpu_split"] * (not implied))
            getattr(shared, "persistent_interface_state", {})["gpu_split"] = self._given

    def _patch_loading(self, models: Any) -> None:
        for name, function in list(vars(models).items()):
            if name.endswith("_loader") and name != "infer_loader" and callable(function):
                setattr(models, name, functools.wraps(function)(functools.partial(self._load, name, function)))
        load_model, unload_model = models.load_model, getattr(models, "unload_model", None)

        @functools.wraps(load_model)
        def switch(model_name: str, *args: Any, **kwargs: Any) -> Any:
            try:
                self._make_room(model_name, *args[:1] or [kwargs.get("loader")])
                return self._remembered(model_name, lambda: load_model(model_name, *args, **kwargs))
            except Refused as refusal:
                self._refusal = refusal
                _tell_api_clients()
                raise
            finally:
                if self._standing:  # or one request's numbers would serve every later one
                    self._shared.args.gpu_split = self._standing

        def unload(*args: Any, **kwargs: Any) -> None:
            self._unloader = caller = sys._getframe(1).f_code.co_name
            self._reloading = caller == "reload_model" or any([*args, *kwargs.values()])  # keep_model_name
            self._postponed = functools.partial(unload_model or _nothing, *args, **kwargs)
            if caller not in (_PAGE, _API) or not self._has_planned_model():
                self._unload()

        models.load_model = switch
        if unload_model:
            models.unload_model = functools.wraps(unload_model)(unload)

    def _patch_model_menu(self, module: Any) -> None:
        """Left alone, the box keeps the last model's numbers for the next."""
        if apply := getattr(module, "apply_model_settings_to_state", None):

            @functools.wraps(apply)
            def with_word(model: str, state: dict[str, Any]) -> Any:
                state.update({"gpu_split": self._standing} if self._standing else {})
                return apply(model, state)

            module.apply_model_settings_to_state = with_word

    def _patch_page(self, page: Any) -> None:
        if steps := getattr(page, "load_model_wrapper", None):

            @functools.wraps(steps)
            def without_traceback(*args: Any, **kwargs: Any) -> Iterator[Any]:
                self._refusal = None
                for status in steps(*args, **kwargs):
                    yield _markdown(str(self._refusal)) if self._refusal else status

            page.load_model_wrapper = without_traceback
        if truncation := getattr(page, "update_truncation_length", None):

            @functools.wraps(truncation)
            def within_plan(*args: Any) -> Any:
                length = truncation(*args)
                return min(length, self._context or length)

            page.update_truncation_length = within_plan

    def _has_planned_model(self) -> bool:
        return getattr(self._shared, "model", None) is not None and is_planned(self._working.get("loader"))

    def _unload(self) -> None:
        unload, self._postponed = self._postponed, None
        if unload:
            unload()

    def _value(self, model: str) -> Any:
        args = self._shared.args
        if self._reloading and model == self._working_name:
            return self._working["gpu_split"]
        if is_blank(args.gpu_split) and not getattr(args, "autosplit", False):
            return self._given if self._unloader == _PAGE else self._standing  # an emptied box is meant
        return args.gpu_split

    def _split_for(self, loader: str | None) -> Any:
        """llama.cpp has a box of its own, and no use for the other's numbers."""
        args = self._shared.args
        if not is_llama(loader):
            return args.gpu_split
        return word_in(args.gpu_split) if is_blank(own := getattr(args, "tensor_split", None)) else own

    def _make_room(self, model: str, loader: str | None) -> None:
        """The working model stays if the next would not fit even without it."""
        args = self._shared.args
        args.gpu_split = self._value(model)
        loader = loader or args.loader
        word = word_in(self._split_for(loader))
        self._standing = self._standing or (word and AUTO)
        if self._postponed and word:
            try:
                with suppress(Unplanned):
                    load, in_child = load_of(loader, model, self._shared), is_llama(self._working["loader"])
                    self._session.look_ahead(load, word, in_child=in_child)
            except Refused:
                self._postponed = None
                vars(args).update(self._working)
                self._shared.model_name = self._working_name
                raise
        self._unload()

    def _remembered(self, model: str, load: Callable[[], Any]) -> Any:
        shared, self._context = self._shared, None
        name = context_name(shared.args)
        asked = getattr(shared.args, name, None)
        try:
            result = load()
        except BaseException as error:
            if getattr(shared, "model", None) is None:
                if isinstance(error, Refused) and not self._reloading:  # which the next request tries again
                    shared.model_name = "None"  # or the API names it as loaded
                cuda.drop_locals(error)
                release_memory()
            raise
        finally:
            if self._context and asked:  # --fit-context holds for one load
                setattr(shared.args, name, asked)
        settings = getattr(shared, "settings", {})
        if self._context and settings.get("truncation_length", 0) > self._context:
            settings["truncation_length"] = self._context
            self._session.say(
                f"Prompts are cut to the {self._context:,} tokens that were planned for. {name} sets that."
            )
        self._working, self._working_name = dict(vars(shared.args)), model
        self._reloading = False
        return result

    def _load(self, loader: str, function: Callable[..., Any], model: str, *args: Any, **kwargs: Any) -> Any:
        arguments, loader = self._shared.args, loader.removesuffix("_loader")
        value = self._split_for(loader)
        word = word_in(value)
        with ExitStack() as changes:
            answer = None if is_blank(value) else self._answer(loader, model, value)
            if word:
                box = "tensor_split" if is_llama(loader) else "gpu_split"
                changes.enter_context(replaced(arguments, box, answer and answer.split))
            if word and answer:
                self._context = answer.recipe.context
                if is_llama(loader):
                    for name, planned in planned_arguments(answer.recipe.flags).items():
                        changes.enter_context(replaced(arguments, name, planned))
                else:
                    setattr(arguments, context_name(arguments), self._context)
                    changes.enter_context(applied(answer, arguments))
            return function(model, *args, **kwargs)

    def _answer(self, loader: str, model: str, value: Any) -> Answer | None:
        args, word = self._shared.args, word_in(value)
        if not word and getattr(args, "autosplit", False):  # which overrides numbers
            return None
        try:
            load = load_of(loader, model, self._shared)
            # The others go by the host's own flags and not by its split, and llama.cpp may choose its own context.
            judged = "exllama" in loader.lower() or (is_llama(loader) and not load.may_shorten)
            return self._session.prepare(load, word or value) if word or judged else None
        except Unplanned as reason:
            if word:
                self._session.step_aside(reason)
            return None


def _nothing() -> None:
    return None


def _markdown(message: str) -> str:
    """A model's name stays text. The remedies stay a list."""
    lines = (re.sub(r"[\\`*_\[\]<>&#|~$]", lambda sign: f"&#{ord(sign[0])};", line) for line in message.splitlines())
    return "\n\n".join(lines)


def _tell_api_clients() -> None:
    """The API answers every failure with the same four words, and before v4 with the status 200."""
    kind = getattr(sys.modules.get("fastapi"), "HTTPException", None)
    if kind is None or hasattr(kind.__init__, "__wrapped__"):
        return
    usual = kind.__init__

    @functools.wraps(usual)
    def with_reason(error: Any, *args: Any, **kwargs: Any) -> None:
        usual(error, *args, **kwargs)
        if isinstance(refusal := sys.exc_info()[1], Refused):
            error.status_code, error.detail = 400, str(refusal)
            raise error from None

    kind.__init__ = with_reason
