"""The recipes, architectures and networks that seawall knows by name. The defences fill it in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from seawall.runtime.errors import look_up
from seawall.runtime.user_code import name_of
from seawall.training.architecture import Architecture, SingleNetwork
from seawall.training.networks import NetworkFunction
from seawall.training.recipe import Recipe, RecipeFunction, Task, adapted


@dataclass(frozen=True)
class Defence:
    """What one defence offers."""

    recipes: Sequence[RecipeFunction]  # each is named after its function, and described by its docstring
    architectures: Sequence[type[Architecture]] = ()  # each has its own `kind`, and a default for every field
    networks: Mapping[str, NetworkFunction] = field(default_factory=dict)


def recipe_name(function: RecipeFunction) -> str:
    return name_of(function).replace("_", "-")


class Registry:
    def __init__(self, defences: Iterable[Defence]) -> None:
        self.recipes: dict[str, RecipeFunction] = {}
        self.architectures: dict[str, type[Architecture]] = {SingleNetwork.kind: SingleNetwork}
        self.networks: dict[str, NetworkFunction] = {}
        for defence in defences:
            self.recipes |= {recipe_name(function): function for function in defence.recipes}
            self.architectures |= {architecture.kind: architecture for architecture in defence.architectures}
            self.networks |= defence.networks

    def recipe(self, name: str, task: Task) -> Recipe:
        recipe = look_up("recipe", name, self.recipes)(task)
        return (
            replace(recipe, schedule=replace(recipe.schedule, precision="float32"))
            if task.paper
            else adapted(recipe, task)
        )

    def network(self, network: str | NetworkFunction) -> str | NetworkFunction:
        """The function of a network that a defence offers. Any other stays as it is."""
        return self.networks.get(network, network) if isinstance(network, str) else network
