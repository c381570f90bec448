from fastapi import HTTPException

from modules import shared
from modules.models import load_model, unload_model
from modules.models_settings import get_model_metadata, update_model_parameters


def _load_model(name, args):
    unload_model()
    if shared.ERA == 2026:
        vars(shared.args).update(vars(shared.original_args))
    update_model_parameters(get_model_metadata(name) | args)
    shared.model, shared.tokenizer = load_model(name)


def _handle(name, args):
    try:
        _load_model(name, args)
    except Exception as error:
        shared.report(error=f"{type(error).__name__}: {error}")
        return HTTPException(status_code=400, detail="Failed to load the model.").detail  # returned, so a 200
    return "OK"


def request(name, args=None):
    try:
        return [200, _handle(name, args or {})]
    except HTTPException as error:
        return [error.status_code, error.detail]
