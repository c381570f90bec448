import re

from modules import shared


def get_model_metadata(model):
    entries = [values for pattern, values in shared.user_config.items() if re.match(pattern.lower(), model.lower())]
    return {name: value for values in entries for name, value in values.items()}


def update_model_parameters(state, initial=False):
    for name, value in state.items():
        if not (initial and name in shared.provided_arguments):
            setattr(shared.args, name, value)


def apply_model_settings_to_state(model, state):
    return state | get_model_metadata(model)
