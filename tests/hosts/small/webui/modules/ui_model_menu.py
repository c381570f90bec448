import traceback

from modules import shared
from modules.models import load_model, unload_model
from modules.models_settings import apply_model_settings_to_state, update_model_parameters


def load_model_wrapper(model, loader):
    try:
        shared.model_name = model if shared.ERA == 2023 else shared.model_name
        unload_model()
        shared.model, shared.tokenizer = load_model(model, loader)
        yield "Successfully loaded"
    except Exception:
        yield traceback.format_exc()


class Page:
    def __init__(self):
        self.widgets = {"gpu_split": "", "loader": shared.args.loader} | shared.persistent_interface_state

    def pick(self, model):
        self.model, self.widgets = model, apply_model_settings_to_state(model, self.widgets)
        return self.widgets["gpu_split"]

    def type(self, values):
        self.widgets |= values

    def load(self):
        update_model_parameters(self.widgets)
        return list(load_model_wrapper(self.model, self.widgets["loader"]))[-1]
