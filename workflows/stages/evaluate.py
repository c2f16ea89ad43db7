"""`teacher/` and `student/` to the table that says whether the student is good, and `evaluation/*.mp4`."""

from dataclasses import replace
from typing import Any

from workflows.evaluation import pictures
from workflows.sampling.model import resolve_teacher
from workflows.sampling.names import ModelRef
from workflows.stages.evaluator import Evaluator
from workflows.stages.job import Job


def run(job: Job) -> dict[str, Any]:
    folder = job.run / "evaluation"
    student_model = replace(job.student(), name="the student")
    teacher_model = replace(resolve_teacher(ModelRef("root", job.run / "teacher"), job.config), name="the teacher")

    evaluator = Evaluator(job, folder)
    with evaluator.using(teacher_model, "teacher"):
        teacher = evaluator.test_teacher("teacher")
        baseline = evaluator.test_baseline("teacher_few_step", teacher, student_model.steps)
    with evaluator.using(student_model, "sampling"):
        student = evaluator.test_student("student")

    tested = {"teacher": teacher, "teacher_few_step": baseline, "student": student}
    rows = {name: evaluator.row(each, teacher) for name, each in tested.items()}
    tiles = {name: each.tiles for name, each in tested.items()}
    pictures.write_sheet(folder / "rows.png", tiles, rows, evaluator.shown_prompts)
    pictures.write_grids(folder, tiles, job.config.video.fps)
    evaluator.drop_unused()
    return {"rows": rows, "distillation": evaluator.conclusion(teacher, baseline, student)}
