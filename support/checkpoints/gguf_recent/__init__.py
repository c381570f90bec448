"""The tensors and metadata of a `RecentModel`, as llama.cpp's converter writes them."""

from support.checkpoints.gguf_recent import attention, delta, gemma, hybrid, latent, parts, sparse

FAMILIES = delta.FAMILIES | gemma.FAMILIES | attention.FAMILIES | hybrid.FAMILIES | latent.FAMILIES | sparse.FAMILIES
# Every other tensor gets ".weight" after its name.
_WHOLE_NAMES = (".bias", ".scale", ".ssm_a", ".ssm_d")


def shapes_of(model):
    family = FAMILIES[model.architecture]
    shapes = parts.tables(model) | family.ends(model)
    for index in model.blocks:
        layer = family.layer(model, index)
        if index >= model.layers:
            layer |= parts.prediction(model)
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return {name if name.endswith(_WHOLE_NAMES) else f"{name}.weight": shape for name, shape in shapes.items()}


def settings_of(model):
    """A family leaves a key out by setting it to None."""
    settings = parts.common_settings(model) | FAMILIES[model.architecture].settings(model)
    return {f"{model.architecture}.{key}": value for key, value in settings.items() if value is not None}
