"""The records of runs and checkpoints, from each older format to the next."""

from seawall.runtime.records import Fields


def run_from_1(run: Fields) -> Fields:
    return run | {
        "plan": _plan_from_1(run["plan"]),
        "kept": run["kept"] and _check_from_1(run["kept"]),
        "checksums": {},
        "device": "",
    }


def checkpoint_from_1(position: Fields) -> Fields:
    return {"position": position | {"history": list(map(_check_from_1, position["history"]))}, "checksum": None}


def _check_from_1(check: Fields) -> Fields:
    return check | {"collapsed": check["commonest_share"] > 0.98}


def _plan_from_1(plan: Fields) -> Fields:
    """Version 1 had one group of settings for each part of any recipe."""
    recipe, backbone = plan["recipe"], plan["backbone"]
    settings = {**recipe["architecture"], **recipe["method"], **recipe["schedule"], **recipe["augmentation"]}
    settings |= {**(recipe["head"] or {}), "codewords": plan["code"]}
    settings |= dict.fromkeys(("relative_rates", "stop_at_error", "balanced", "label_attack"), False)
    # Only the published schedules had 20 checks and no Muon.
    settings["precision"] = "float32" if settings["checks"] == 20 and not settings["muon_lr"] else "auto"
    kind = settings.pop("kind")
    if backbone:
        backbone = backbone | {"run": backbone["run"] and _plan_from_1(backbone["run"]), "enlarged_to": None}
    return {
        **{key: plan[key] for key in ("name", "inputs", "data_digest", "seed")},
        "architecture": "ode-head" if recipe["head"] else kind,
        "settings": settings,
        "backbone": backbone,
        "task": None,
        "code_digests": {},
        "needs": ["backbone"] if backbone and not (backbone["run"] or backbone["source"]) else [],
    }
