"""Editing an audit's folder, carelessly or with every hash put right."""

import html
import json
import re
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load_file, save_file

import seawall
from seawall.auditing.stored import write_result
from seawall.runtime.outputs import output_folder

LINEAR = "from torch import nn\n\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 2))\n"


def as_text(page):
    return " ".join(html.unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.DOTALL)).split())


@dataclass
class NoAttack:
    name = "none"

    def __call__(self, context, effort):
        return []


def edit_summary(folder, change):
    fields = json.loads((folder / "result.json").read_text())
    change(fields)
    (folder / "result.json").write_text(json.dumps(fields))


def edit_tensors(folder, change):
    tensors = {name: values.clone() for name, values in load_file(folder / "examples.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "examples.safetensors")


def forge(result, out, **fields):
    """A stored audit that agrees with itself in every field and hash."""
    with output_folder(out, "forgery", files=()) as folder:
        write_result(replace(result, **fields), folder)
    forged = seawall.load_audit(out, (result.original, result.labels))
    assert forged.contradictions == []
    return forged


def without_examples(result, images):
    examples = result.evidence.examples
    return replace(result.evidence, examples=examples.select(~torch.isin(examples.image, images)))


def with_noise(scores):
    return scores + 0.3 * torch.randn_like(scores)
