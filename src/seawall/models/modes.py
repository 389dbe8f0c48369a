"""Eval mode for a user's model, short of undoing a choice that its user made."""

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

DROPOUT_SWITCHED_OFF = (
    "Part of the model was in eval mode, but a dropout layer outside that part was not, and was switched off. If it "
    "is meant to stay on, call eval() on the whole model, and then train() on that layer."
)


def is_training(module: nn.Module) -> bool:
    """A module from `torch.jit.freeze` has no mode."""
    return getattr(module, "training", False)


def set_mode(model: nn.Module, training: bool) -> None:
    # A module from torch.export has its mode fixed, and replaces `train` with a function that raises.
    if not any("train" in vars(module) for module in model.modules()):
        model.train(training)
        return
    model.training = training
    for child in model.children():
        set_mode(child, training)


def enter_eval_mode(model: nn.Module) -> list[nn.Module]:
    """A part that is in eval mode already stays as it is, with any layer inside it that was left in train mode.

    Returns the dropout layers that were switched off.
    """
    settled = {
        inner: is_training(inner) for part in model.modules() if not is_training(part) for inner in part.modules()
    }
    dropouts = [module for module in model.modules() if isinstance(module, _DropoutNd) and module.training and module.p]
    if is_training(model):
        set_mode(model, training=False)
    for module, training in settled.items():
        module.training = training
    return [module for module in dropouts if not module.training]


def has_eval_part(model: nn.Module) -> bool:
    return any(not is_training(module) and list(module.parameters(recurse=False)) for module in model.modules())
