"""Which prompts a run judges and evaluates on, and what its evaluation will be able to say with them."""

from collections import Counter
from importlib.resources import files

from oracle.sets.paired import LEAST_PROMPTS
from workflows.core.errors import Refusal
from workflows.core.logs import counted
from workflows.datasets import images
from workflows.datasets.manifests import Dataset
from workflows.datasets.prompts import Request
from workflows.datasets.sample import sample_of
from workflows.datasets.windows import Cutting, require_first_frame
from workflows.driver.preflight import data
from workflows.driver.preflight.data import TrainingData
from workflows.evaluation import good, workload
from workflows.stages import prompts
from workflows.stages.plan import Case, Plan

GIVE_IMAGES = "Give evaluation.prompt_file a column, image."


def choose(plan: Plan) -> TrainingData:
    """Fill in the cases and the evaluation's prompts. The training data may be gone if nothing needs it."""
    config = plan.config
    asked = prompts.first_of(config, prompts.to_generate(config))
    listed = prompts.read(config, "evaluation.prompt_file") if plan.judged or "evaluate" in plan.stages else None
    starts_at_clips = bool(plan.outline.image_keys) and not sample_of(config).first_frame

    lacks_image = starts_at_clips and not asked[0].image
    lacks_prompt = not (asked[0].prompt or plan.first_caption)
    needs_data = "data" in plan.reads or "preprocess" in plan.stages or lacks_image or lacks_prompt
    training = data.find(plan) if needs_data else TrainingData()

    plan.prompts_to_encode = len(set(training.captions)) + len(training.requests)
    _choose_cases(plan, asked, training)
    requests = [case.request for case in plan.cases]
    if {"preprocess", "distill"} & set(plan.stages):
        requests += training.requests
    captions = {caption.strip() for caption in training.captions}
    prompts.require_images(config, requests, captions, "Give generation.image.")
    if "evaluate" in plan.stages:
        choose_for_evaluation(plan, listed, training)
    if training.dataset and starts_at_clips:
        _require_first_frames(plan, training.dataset)
    if plan.clears_root:
        used = [request.image for request in (*requests, *plan.evaluation_requests) if request.image]
        plan.run.check_holds_none({f"the image {image}": image for image in used})
    return training


def _choose_cases(plan: Plan, asked: list[Request], training: TrainingData) -> None:
    """With no prompt given, the first caption is judged. With no clips, a training prompt brings its first image."""
    images_by_prompt = {} if plan.config.has_clips else dict(reversed(training.requests))
    for number, (prompt, image) in enumerate(asked, 1):
        understood = sample_of(plan.config).as_understood(prompt or plan.first_caption)
        plan.cases.append(Case(number, Request(understood, image or images_by_prompt.get(understood, ""))))
    if asked[0].prompt.strip() not in ("", plan.request.prompt):
        plan.notes.append(f"The toy model reads the prompt as {plan.request.prompt!r}.")


def _require_first_frames(plan: Plan, dataset: Dataset) -> None:
    """A prompt with no image starts at the first frame of its clip, so preprocessing must not skip that clip."""
    cutting = Cutting.of(plan.config)
    for case in plan.cases:
        if not case.request.image:
            require_first_frame(dataset, cutting, [case.request.prompt], "Give generation.image, or another prompt.")
    # The evaluation leaves out the prompts that get no image, and needs only one that does.
    if "evaluate" in plan.stages and not any(request.image for request in plan.evaluation_requests):
        require_first_frame(dataset, cutting, [request.prompt for request in plan.evaluation_requests], GIVE_IMAGES)


def choose_for_evaluation(plan: Plan, listed: list[Request] | None, training: TrainingData) -> None:
    """`listed` are those of `evaluation.prompt_file`."""
    config = plan.config
    clips = Counter(training.captions)
    understood = [prompts.as_understood(config, request) for request in listed or _default_requests(plan, training)]
    requests = list(dict.fromkeys(understood))[: config.evaluation.max_prompts]
    prompts.require_images(config, requests, {caption.strip() for caption in clips}, GIVE_IMAGES)

    unseen = _unseen(requests, training)
    if LEAST_PROMPTS <= len(unseen) < len(requests):
        plan.notes.append(f"The evaluation leaves out {counted(len(requests) - len(unseen), 'training caption')}.")
        requests = unseen
    plan.evaluation_requests = requests
    plan.unseen_prompts = len(unseen)

    counts = [clips[request.prompt] for request in requests]
    if plan.outline.image_keys:  # A sample starts at one clip, or at an image of the user's.
        counts = [0 if request.image else min(clips[request.prompt], 1) for request in requests]
    # A run's adapter is judged as a second student.
    students = 2 if config.has_adapter and not config.evaluation.student else 1
    work = workload.estimate(config, counts, students)
    plan.evaluation = work
    plan.notes.append(str(work))
    if why := good.why_unproved(len(unseen), config.evaluation.samples_per_clip):
        plan.notes.append(f"This run can find the student bad, but cannot prove it good: {why}.")


def _default_requests(plan: Plan, training: TrainingData) -> list[Request]:
    config = plan.config
    captions = [Request(caption) for caption in dict.fromkeys(training.captions)]
    if config.evaluation.prompts == "captions" and captions:
        return [plan.request, *captions]
    if held_out := sample_of(config).held_out:
        return [Request(caption) for caption in held_out]
    if not plan.outline.image_keys:
        lines = files("workflows.evaluation").joinpath("prompts.txt").read_text("utf-8").splitlines()
        return [Request(line) for line in lines]
    # Our own held-out prompts have no images.
    if not (captions or training.requests):
        raise Refusal(f"{config.model.family} starts from an image. {GIVE_IMAGES}")
    plan.notes.append("The evaluation uses training images. For others, give evaluation.prompt_file with images.")
    return captions or training.requests


def _unseen(requests: list[Request], training: TrainingData) -> list[Request]:
    """Those that training never saw with the same image. Only the images of matching prompts are read."""
    asked = {request.prompt.casefold() for request in requests}
    seen = set()
    for prompt, image in (*map(Request, training.captions), *training.requests):
        if prompt.strip().casefold() in asked:
            seen.add((prompt.strip().casefold(), images.digest(image)))
    return [request for request in requests if (request.prompt.casefold(), images.digest(request.image)) not in seen]
