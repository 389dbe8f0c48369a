import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from seawall.runtime.code_digest import _library, code_digest

SOURCE = """
import argparse, dataclasses, functools, logging
import torch
from torch import nn

SCALE, UNRELATED = 2, 1
OPTIONS = argparse.Namespace(depth=3)
log = logging.getLogger("mine")

@functools.lru_cache
def cached():
    return 5

@torch.no_grad()
def helper(x, shift=7):
    return x + shift + cached() if x in {"a", "b", "c"} else helper(OPTIONS.depth)

@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float = 0.25

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.1))
        self.settings, self.act = Settings(), torch.relu
        self.register_forward_hook(lambda module, inputs, output: output * 11)

    def forward(self, x):
        log.debug("called")
        return SCALE * helper(self.layers(x)).tanh()[:19]

def outer(factor):
    return lambda x: factor * x

things = Net(), outer(13), functools.partial(outer, 17)
"""


def things(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names["things"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2, 1\n", "3, 1\n"),
        ("depth=3", "depth=4"),
        ("return 5", "return 6"),
        ("shift=7", "shift=8"),
        ("0.25", "0.5"),
        ("0.1", "0.2"),
        ("torch.relu", "torch.sin"),
        ("* 11", "* 12"),
        ("tanh", "sigmoid"),
        ("(13)", "(14)"),
        ("17", "18"),
        (":19", ":20"),
    ],
)
def test_a_change_to_anything_that_the_code_reaches_counts(old, new):
    assert code_digest(things(SOURCE.replace(old, new))) != code_digest(things(SOURCE))


def test_comments_unrelated_code_weights_and_modes_do_not_count():
    edited = things("# A comment.\n\n" + SOURCE.replace("2, 1\n", "2, 9\n") + "print('done')\n")
    torch.nn.init.ones_(edited[0].eval().layers[0].weight)
    assert code_digest(edited) == code_digest(things(SOURCE))


def test_a_script_that_an_installed_launcher_runs_is_still_the_users(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", pytest.__file__, raising=False)
    _library.cache_clear()
    assert code_digest(things(SOURCE.replace("return 5", "return 6"))) != code_digest(things(SOURCE))


def test_another_process_gives_the_same_digest():
    program = f"{SOURCE}\nfrom seawall.runtime.code_digest import code_digest\nprint(code_digest(things))"
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "5"})
    assert printed.decode().strip() == code_digest(things(SOURCE))


@pytest.mark.parametrize(
    "source",
    [
        "import my_helpers\nthings = lambda: my_helpers.value()",
        "def things():\n    from my_helpers import value\n    return value()",
    ],
)
def test_a_users_other_files_are_followed(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for body in "return 1", "return 1  # the same", "return 22":
        (tmp_path / "my_helpers.py").write_text(f"def value():\n    {body}\n")
        digests.append(code_digest(things(source)))
        del sys.modules["my_helpers"]
    assert digests[0] == digests[1] != digests[2]


FORMS = {
    "exported": lambda model: torch.export.export(model, (torch.ones(2, 2),)).module(),
    "traced by fx": torch.fx.symbolic_trace,
    "parametrised": lambda model: nn.Sequential(nn.utils.parametrizations.weight_norm(model[0]), model[1]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_module_that_torch_has_rewritten_has_a_steady_digest(form):
    digests = [
        code_digest(FORMS[form](nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(slope)))) for slope in (0.1, 0.1, 0.2)
    ]
    assert digests[0] == digests[1] != digests[2]
