"""The end of a run: judge the video or record it, and write the summary, the report and the JUnit file."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import oracle
from oracle.files import say
from oracle.golden import DegenerateClip, record, refuse_broken
from oracle.goldens.sidecar import digest
from oracle.judge.result import Check, Result
from oracle.report import Text, write_html, write_junit, write_junit_error
from oracle.report.page import write_page
from oracle.video import read_video
from workflows.core import records
from workflows.core.chain import STAGES
from workflows.core.errors import RunError
from workflows.datasets import images
from workflows.driver.report import run as report
from workflows.driver.verdict import goldens, questions
from workflows.driver.verdict.questions import Answer
from workflows.evaluation import first_frame
from workflows.stages.plan import Plan

EXIT_STATUS = {"pass": 0, "recorded": 0, "fail": 1, "error": 3}
OUTPUTS = ("summary.json", "report.html", "junit.xml")


def judge(plan: Plan) -> dict[str, Any]:
    config, plans = plan.config, plan.per_prompt()
    golden = Path(plan.golden) if plan.golden else None
    is_recording = golden is not None and config.oracle.write_reference
    results, signature = [_check(each, not is_recording) for each in plans], questions.signature_of(plan)
    evaluation = plan.run.result("evaluate") if "evaluate" in plan.stages else None
    answers = {
        "sound": questions.sound(results),
        "trained": questions.trained(plan, signature, None if is_recording else golden),
        "good": questions.good(evaluation["distillation"] if evaluation else None, config.evaluation.gate),
    }
    if not (golden and is_recording):
        verdict = "fail" if any(answer.fails for answer in answers.values()) else "pass"
        message = f"Judged against {golden}." if golden else "Judged without a golden."
        return _finish(plan, verdict, message, results, answers)

    said = []
    try:
        for each, result in zip(plans, results, strict=True):
            if not result["geometry"].passed:
                raise DegenerateClip(f"{each.video} is not {config.video}, and was not recorded as the golden.")
            if astray := [check for check in result.failures if check.name in first_frame.NAMES]:
                raise DegenerateClip(f"{each.video} was not recorded as the golden: {astray[0].detail}.")
        if failed := [name for name in ("trained", "good") if answers[name].fails]:
            return _finish(plan, "fail", f"Nothing was recorded: the student is not {failed[0]}.", results, answers)
        for each in plans[1:]:  # before the first is replaced
            refuse_broken(each.video)
        for each in plans:
            said.append(_record(each, each.numbered(golden), signature))
    except DegenerateClip as error:
        message = "\n".join([*said, str(error)])
        return _finish(plan, "fail", message, results, answers | {"sound": Answer(False, [str(error)])})
    answers["sound"] = Answer(True, ["The student's video is not degenerate, and is the golden now."])
    return _finish(plan, "recorded", "\n".join(said), [_check(each, True) for each in plans], answers)


def _check(plan: Plan, with_golden: bool) -> Result:
    video, tolerance = plan.config.video, plan.config.oracle.tolerance
    result = oracle.check(
        plan.video,
        plan.golden if with_golden else None,
        frames=video.num_frames,
        size=(video.width, video.height),
        fps=video.fps,
        tolerance=None if tolerance == "auto" else tolerance,
    )
    if not (plan.outline.image_keys and result["geometry"].passed):
        return result
    started = first_frame.checks(read_video(plan.video), images.load(str(plan.image), video))
    return replace(result, checks=[*started, *result.checks])


def _record(plan: Plan, golden: Path, signature: dict[str, Any]) -> str:
    is_new = not golden.exists() or digest(golden) == digest(plan.video)
    provenance, tolerance = goldens.provenance(plan) | {"training": signature}, goldens.tolerance_to_record(plan.config)
    calibration = record(plan.video, golden, provenance, goldens.good_clips(plan), tolerance=tolerance)
    review = "" if is_new else f" {golden.stem}.review.png beside it shows it next to the previous one."
    return f"Recorded {golden}. Look at it before you commit it.{review} {calibration.summary()}"


def of_error(error: RunError) -> str:
    return "fail" if error.exit_status == 1 else "error"


def report_failure(plan: Plan, error: RunError) -> None:
    _finish(plan, of_error(error), str(error), [], {})


def catch_up(plan: Plan, cause: str) -> str:
    root = f"root={shlex.quote(str(plan.run.root))}"
    # Checkpoints never continue on other data.
    first = f"`python -m workflows.pretrain {root}`, then " * STAGES[cause].is_cache
    return f"To catch up, run {first}`python -m workflows.e2e {root} resume=true`."


def outdate(plan: Plan, cause: str) -> bool:
    """Withdraw the verdict, if the root has one that rests on what the stage `cause` is about to replace."""
    run, summary = plan.run, records.read_record(plan.run / "summary.json")
    if not summary or (cause == "evaluate" and not summary["evaluation"]):
        return False
    message = f"Out of date: {cause} ran after this run was judged. {catch_up(plan, cause)}"
    write_junit_error(run / "junit.xml", plan.config.name, message)
    write_html(
        None, run / "report.html", title=plan.config.name, sections=[Text("This run", [message])], verdict="stale"
    )
    withdrawn: dict[str, Any] = {"verdict": "stale", "message": message, "proves": [], "questions": {}, "oracle": None}
    withdrawn["prompts"] = []
    records.write_record(run / "summary.json", summary | withdrawn)
    return True


def _finish(plan: Plan, verdict: str, message: str, clips: list[Result], answers: dict[str, Answer]) -> dict[str, Any]:
    run, judged = plan.run, list(zip(plan.per_prompt(), clips, strict=False))
    # The reports show one video in full: the first that fails, or else the first.
    shown, result = min(judged, key=lambda pair: pair[1].passed, default=(plan, None))
    manifests = {name: each for name in plan.stages if (each := run.manifest(name)) and not each.get("outdated_by")}
    results = {name: manifest["result"] for name, manifest in manifests.items()}
    summary: dict[str, Any] = {
        "verdict": verdict,
        "message": message,
        "proves": [name for name, answer in answers.items() if answer.holds],
        "questions": {name: answer.to_dict() for name, answer in answers.items()},
        "scale": plan.config.scale,
        "device": goldens.device_name(plan.config.device),
        "golden": plan.golden,
        "oracle": None if result is None else result.to_dict(),
        "prompts": [{"prompt": each.prompt, "video": each.video.name} | x.to_dict() for each, x in judged],
        "generation": results.get("generate"),
        "data": results.get("preprocess", {}).get("account"),
        "stage1": {"updates": results["pretrain"]["updates"]} if "pretrain" in results else None,
        "stage2": results.get("distill", {}).get("counts"),
        "adapter": results.get("export", {}).get("adapter"),
        "evaluation": results.get("evaluate", {}).get("rows"),
        "distillation": results.get("evaluate", {}).get("distillation"),
        "attention": plan.attention,
        "seconds": {name: manifest["seconds"] for name, manifest in manifests.items()},
        "notes": plan.notes,
        "read": {part: digest for manifest in manifests.values() for part, digest in manifest["wrote"].items()},
    }
    records.write_record(run / "summary.json", summary)
    title, page = f"{plan.config.name}, scale={plan.config.scale}", report.page(shown, summary, result, answers)
    write_page(run / "report.html", title, verdict, page)
    if result is None:
        write_junit_error(run / "junit.xml", plan.config.name, message)
        return summary
    # A video that is unfit to be a golden can pass every check that needs none.
    asked = {name: answer for name, answer in answers.items() if name != "sound" or (answer.fails and result.passed)}
    cases = [
        Check(name, not answer.fails, "yes" if answer.holds else None, detail=" ".join(answer.why))
        for name, answer in asked.items()
    ]
    for one, other in judged if plan.more_prompts else ():
        cases.append(Check(one.video.name, other.passed, other.verdict, detail=other.headline()))
    write_junit(replace(result, checks=[*result.checks, *cases]), run / "junit.xml")
    table = [result.table(), ""] if not result.passed else [x for x in result.notes if x.startswith("Skipped")]
    adapter = [f"Adapter: {run.adapter}. {found['gap']}"] if (found := summary["adapter"]) else []
    ending = [message, *adapter, f"Report: {run / 'report.html'}", "", *questions.lines(answers), f"Verdict: {verdict}"]
    say("\n".join(["", *table, *ending]))
    return summary
