"""A joint hypes file, or one task's, as the keys of a recipe."""

import os

from raytrain.errors import InputError
from raytrain.hypes.file import Hypes
from raytrain.hypes.tasks import DECODERS, Keys
from raytrain.recipe.schema import JOINT
from raytrain.storage import StoragePath

_OPTIMIZERS = {"Adam": "adam", "RMS": "rmsprop", "SGD": "sgd"}
_RESNETS = {50: "resnet50.a1_in1k", 101: "resnet101.a1_in1k", 152: "resnet152.a1_in1k"}
_RESNET_PENALTY = 4e-5
# Keys that the original never reads, that only wire its programs together, or that other keys switch off.
_WITHOUT_EFFECT_BY_SECTION = {
    "model": "optimizer_file evaluator_file",
    "logging": "display_iter eval_iter write_iter save_iter image_iter",
    "dirs": "data_dir output_dir",
    "data": "semantic eval_cmd",
    "arch": "whitening image_size num_channels deep_channels layers fcn_in deep_feat inner_channels inner_kernel "
    "use_crop",
    "solver": "max_steps batch_size threads rnd_seed hungarian_iou weights epsilon adam_eps steps learning_rate "
    "learning_rate_step",
    "jitter": "lower_size upper_size sig res_chance max_crop crop_chance patch_height patch_width reseize_image "
    "resize_image low_res crop_height crop_width rcrop_height rcrop_width",
    "selection": "weights",
    "loss_build": "weighted weights",
}
_WITHOUT_EFFECT = {
    *(f"{section}.{key}" for section, keys in _WITHOUT_EFFECT_BY_SECTION.items() for key in keys.split()),
    *("path", "resnet", "no_moving_avg", "use_fc_wd", "use_fcn", "use_fc", "only_road", "down_score", "scale_down"),
    *("grid_height", "grid_width", "wd", "load_pretrained", "use_moving_average_bn", "early_feat_channels"),
    *("rezoom_w_coords", "rezoom_h_coords", "rezoom_conf_scale", "rezoom_change_loss"),
}


def convert(file: StoragePath, data: StoragePath | None) -> tuple[Keys, dict[str, list[str]]]:
    """The recipe's keys, and for each hypes file the keys that have no effect."""
    top = Hypes(file)
    try:
        is_joint = any(key.startswith("models.") for key in top.keys)
        files = {name: Hypes(file.parent / top(f"models.{name}")) for name in top("model_list")} if is_joint else {}
        default_data = os.environ.get("TV_DIR_DATA") or (file.parent / top("dirs.data_dir", "../DATA")).uri
        keys = _recipe(top, files, data or StoragePath.parse(default_data))
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"{file}, or a file that it names, has a value of the wrong kind: {error}") from None
    return keys, {hypes.path.name: hypes.unread(_WITHOUT_EFFECT) for hypes in (top, *files.values())}


def _recipe(top: Hypes, files: dict[str, Hypes], data: StoragePath) -> Keys:
    tasks, encoders, head_penalties = {}, [], {}
    for name, hypes in files.items() or [("", top)]:
        decoder = hypes.choice("model.objective_file", {name: name for name in DECODERS})
        task = DECODERS[decoder](hypes, data, decoder)
        name = name or task["type"]
        hypes.expect("jitter.fix_shape", False, "frames are resized and never padded")
        encoder, tap = _encoder(hypes, task["type"], decoder)
        tasks[name] = task | ({"tap": tap} if tap else {})
        encoders.append(encoder)
        if module := {"fcn8s": "scores", "high_res": "convs"}.get(task["head"]):
            head_penalties[f"heads.{name}.{module}"] = hypes("wd")
    encoder, *others = encoders
    if any(other != encoder for other in others):
        raise top.refusal("models", "the tasks' files ask for different encoders, but there is one for all")
    if any(task.get("tap") == "fc7" for task in tasks.values()):
        encoder["options"] = {"fc": True}
    first_file = next(iter(files.values()), top)
    penalties = {"encoder.convs": first_file("wd")} if "vgg" in encoder["model"] else {"encoder": _RESNET_PENALTY}
    selection, solver = _selection(top, files, tasks) if files else ({"policy": JOINT}, top)
    optimizer, schedule = _solver(solver)
    log, validate, checkpoint = (top(f"logging.{event}_iter") for event in ("display", "eval", "save"))
    return {
        "name": top.path.name.rpartition(".")[0] or top.path.name,
        "steps": top("solver.max_steps"),
        "encoder": encoder,
        "tasks": tasks,
        "selection": selection,
        "optimizer": optimizer | {"momentum": 0, "weight_decay": 0, "penalties": penalties | head_penalties},
        "schedule": schedule,
        "every": {"log": log, "validate": validate, "checkpoint": checkpoint},
        "keep_checkpoints": 10,
    }


def _encoder(hypes: Hypes, task_type: str, decoder: str) -> tuple[Keys, str | None]:
    """The encoder's keys, and the feature map that this task's head takes."""
    is_resnet = hypes.choice("model.architecture_file", {"fcn8_vgg.py": False, "vgg.py": False, "resnet.py": True})
    if is_resnet:
        hypes.expect("use_moving_average_bn", True, "a prediction must not depend on the batch around it")
        return {"model": hypes.choice("arch.layers", _RESNETS), "pretrained": hypes("load_pretrained", True)}, None
    key = {"segmentation": "arch.fcn_in", "detection": "arch.deep_feat"}.get(task_type)
    tap = hypes.choice(key, {"pool5": "pool5", "fc7": "fc7"}, "pool5") if key else "pool5"
    return {"model": "multinet_vgg16", "pretrained": True}, "fc7" if decoder == "kitti_multiloss.py" else tap


def _selection(top: Hypes, files: dict[str, Hypes], tasks: dict[str, Keys]) -> tuple[Keys, Hypes]:
    """The `selection` keys, and the file of the shared solver. Adds an `optimizer` to tasks that also train alone."""
    names, is_random = list(files), top("selection.random")
    given_weights = top("selection.weights") if is_random or top("selection.use_weights") else [1] * len(names)
    if len(given_weights) != len(names):
        raise top.refusal("selection.weights", f"expected one for each of {', '.join(names)}")
    weights = dict(zip(names, given_weights, strict=True))
    selection, main_task = {}, names[0]
    if top("loss_build.recombine"):  # the joint loss replaces the segmentation loss
        by_type = {task["type"]: name for name, task in tasks.items()}
        if "segmentation" not in by_type:
            raise top.refusal("loss_build.recombine", "this needs a segmentation task")
        main_task = by_type["segmentation"]
        weights = {JOINT: weights[main_task]} | weights | {main_task: 0}
        if top("loss_build.weighted"):
            ordered = [by_type[kind] for kind in ("segmentation", "detection", "classification") if kind in by_type]
            selection["joint_weights"] = dict(zip(ordered, top("loss_build.weights"), strict=True))
    for name in names:
        optimizer, schedule = _solver(files[name])
        if weights[name] and name != main_task:
            tasks[name]["optimizer"] = optimizer | {"clip": optimizer["clip"] or 0, "schedule": schedule}
    if not any(weights[name] for name in names):
        return {"policy": JOINT, **selection}, files[main_task]
    return {"policy": "random" if is_random else "cycle", "weights": weights, **selection}, files[main_task]


def _solver(hypes: Hypes) -> tuple[Keys, Keys]:
    """The keys of `optimizer` and of `schedule`."""
    optimizer = hypes.choice("solver.opt", _OPTIMIZERS, "Adam")
    schedule = {"decay": "constant", "warmup": 0}
    if lrs := hypes("solver.learning_rates", None):
        # Schedules interpolate, so each constant piece needs a point at its first step and one at its last.
        milestones = hypes("solver.steps")[: len(lrs) - 1]
        firsts = dict(zip([0, *milestones], lrs, strict=True))
        lasts = {milestone - 1: value for milestone, value in zip(milestones, lrs, strict=False)}
        lr = dict(sorted((firsts | lasts).items()))
    else:
        lr = hypes("solver.learning_rate")
        if period := hypes("solver.learning_rate_step", None):
            schedule |= {"decay": "exponential", "factor": 0.5, "period": period, "hold": 2 * period}
    is_segmentation = "solver.adam_eps" in hypes.keys and "seg" in hypes("model.input_file")
    eps = hypes("solver.adam_eps" if optimizer == "adam" and is_segmentation else "solver.epsilon", 1e-5)
    clip = hypes("clip_norm", 1.0)
    return {"type": optimizer, "lr": lr, "eps": eps, "clip": clip if clip > 0 else None}, schedule
