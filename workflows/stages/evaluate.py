"""`teacher/`, `student/` and `lora/` to the table that says whether they are good, and `evaluation/*.mp4`."""

from dataclasses import replace
from typing import Any

from workflows.datasets.shards import content_key
from workflows.evaluation import pictures, ranking
from workflows.evaluation.scores import score
from workflows.sampling.model import resolve_teacher
from workflows.sampling.names import ModelRef
from workflows.stages import adapter, contest, showing
from workflows.stages.evaluator import Evaluator
from workflows.stages.job import Job


def run(job: Job) -> dict[str, Any]:
    folder = job.run / "evaluation"
    teacher_model = replace(resolve_teacher(ModelRef("root", job.run / "teacher"), job.config), name="the teacher")
    models = {"student": replace(job.student(), name="the student")}
    if job.run.adapter.exists():
        models["adapter"] = adapter.as_loaded(job, job.run.adapter, models["student"].schedule)

    evaluator = Evaluator(job, folder)
    teacher, baselines, students = contest.run(evaluator, teacher_model, list(models.values()))
    if not job.world.is_main:
        return {}
    (baseline,) = baselines.values()
    judged = dict(zip(models, students, strict=True))

    tested = {"teacher": teacher, "teacher_few_step": baseline, **judged}
    rows = {name: evaluator.row(each, teacher) for name, each in tested.items()}
    tiles = {name: showing.first_tiles(evaluator, name, each) for name, each in tested.items()}
    pictures.write_sheet(folder / "rows.png", tiles, rows, evaluator.shown_prompts)
    pictures.write_grids(folder, tiles, job.config.video.fps)
    found = {}
    for name, each in judged.items():
        found[name] = evaluator.conclusion(teacher, baseline, each, name)
        found[name]["worst"] = showing.write_worst(evaluator, name, each, teacher)
    if "adapter" in found and found["adapter"]["good"] is False:
        found["adapter"]["findings"].append(adapter.advice(job, found["student"]["good"] is False))
    names = {label: content_key(label, list(seeds)) for label, seeds in evaluator.seeds.items()}
    ranking.store(folder, score(judged["student"].drawn, teacher.drawn), score(teacher.drawn, teacher.drawn), names)
    evaluator.drop_unused()
    return {"rows": rows, "distillation": found["student"], "adapter": found.get("adapter")}
