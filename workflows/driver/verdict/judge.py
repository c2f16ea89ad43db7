"""The end of a run: judge the video or record it, and write the summary, the report and the JUnit file."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import oracle
from oracle.files import say
from oracle.golden import DegenerateClip, record, refuse_broken
from oracle.goldens.sidecar import digest
from oracle.judge.result import Check, Result
from oracle.report import Text, write_html, write_junit, write_junit_error
from oracle.video import read_video
from workflows.core import records
from workflows.core.chain import STAGES
from workflows.core.config.printing import command
from workflows.core.errors import RunError
from workflows.datasets import images
from workflows.driver.report import cards, overview
from workflows.driver.report import run as report
from workflows.driver.verdict import advice, goldens, questions
from workflows.driver.verdict.advice import Advice
from workflows.driver.verdict.questions import Answer
from workflows.evaluation import first_frame
from workflows.stages import going_back
from workflows.stages.plan import Case, Plan

EXIT_STATUS = {"pass": 0, "recorded": 0, "fail": 1, "error": 3}
OUTPUTS = ("summary.json", "report.html", "junit.xml")


def judge(plan: Plan) -> dict[str, Any]:
    """Returns the summary."""
    config = plan.config
    golden = Path(plan.golden) if plan.golden else None
    is_recording = golden is not None and config.oracle.write_reference
    results = [_check(plan, case, with_golden=not is_recording) for case in plan.cases]
    signature = questions.signature_of(plan)
    evaluation = plan.run.result("evaluate") if "evaluate" in plan.stages else None
    answers = {
        "sound": questions.sound(results),
        "trained": questions.trained(plan, signature, None if is_recording else golden),
        "good": questions.all_good(evaluation, config.evaluation.gate),
    }
    if golden and is_recording:
        return _record_all(plan, golden, signature, results, answers)
    verdict = "fail" if any(answer.fails for answer in answers.values()) else "pass"
    message = f"Judged against {golden}." if golden else "Judged without a golden."
    advised = advice.after_verdict(plan, answers) if verdict == "fail" else None
    return _finish(plan, verdict, message, results, answers, advised)


def _check(plan: Plan, case: Case, with_golden: bool) -> Result:
    video, tolerance = plan.config.video, plan.config.oracle.tolerance
    result = oracle.check(
        plan.video_of(case),
        plan.golden_of(case) if with_golden else None,
        frames=video.num_frames,
        size=(video.width, video.height),
        fps=video.fps,
        tolerance=None if tolerance == "auto" else tolerance,
    )
    if not (plan.outline.image_keys and result["geometry"].passed):
        return result
    started = first_frame.checks(read_video(plan.video_of(case)), images.load(str(plan.image_of(case)), video))
    return replace(result, checks=[*started, *result.checks])


def _record_all(
    plan: Plan, golden: Path, signature: dict[str, Any], results: list[Result], answers: dict[str, Answer]
) -> dict[str, Any]:
    said = []
    try:
        for case, result in zip(plan.cases, results, strict=True):
            _refuse_unfit(plan, case, result)
        for name in ("trained", "good"):
            if answers[name].fails:
                return _finish(plan, "fail", f"Nothing was recorded: the student is not {name}.", results, answers)
        for case in plan.cases[1:]:  # Before the first golden is replaced.
            refuse_broken(plan.video_of(case))
        for case in plan.cases:
            said.append(_record(plan, case, case.numbered(golden), signature))
    except DegenerateClip as error:
        message = "\n".join([*said, str(error)])
        return _finish(plan, "fail", message, results, answers | {"sound": Answer(False, [str(error)])})
    answers["sound"] = Answer(True, ["The student's video is intact, and is now the saved reference (the golden)."])
    against_new = [_check(plan, case, with_golden=True) for case in plan.cases]
    return _finish(plan, "recorded", "\n".join(said), against_new, answers)


def _refuse_unfit(plan: Plan, case: Case, result: Result) -> None:
    video = plan.video_of(case)
    if not result["geometry"].passed:
        raise DegenerateClip(f"{video} is not {plan.config.video}, and was not recorded as the golden.")
    for check in result.failures:
        if check.name in first_frame.MEANINGS:
            raise DegenerateClip(f"{video} was not recorded as the golden: {check.detail}.")


def _record(plan: Plan, case: Case, golden: Path, signature: dict[str, Any]) -> str:
    video = plan.video_of(case)
    said = f"Recorded {golden}. Look at it before you commit it."
    if golden.exists() and digest(golden) != digest(video):
        said += f" {golden.stem}.review.png beside it shows it next to the previous one."
    provenance = goldens.provenance(plan, case) | {"training": signature}
    tolerance = goldens.tolerance_to_record(plan.config)
    calibration = record(video, golden, provenance, goldens.good_clips(plan, case), tolerance=tolerance)
    return f"{said} {calibration.summary()}"


def of_error(error: RunError) -> str:
    return "fail" if error.exit_status == 1 else "error"


def report_failure(plan: Plan, error: RunError, advised: Advice | None = None) -> None:
    _finish(plan, of_error(error), str(error), [], {}, advised)


def catch_up(plan: Plan, cause: str) -> str:
    root = {"root": plan.run.root}
    resume = f"`{command('e2e', root | {'resume': True})}`"
    if STAGES[cause].is_cache:  # Checkpoints never continue on other data.
        return f"To catch up, run `{command('pretrain', root)}`, then {resume}."
    return f"To catch up, run {resume}."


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


def _finish(
    plan: Plan,
    verdict: str,
    message: str,
    results: list[Result],
    answers: dict[str, Answer],
    advised: Advice | None = None,
) -> dict[str, Any]:
    """`results` has one for each case, or none if the run broke before its verdict."""
    run = plan.run
    judged = dict(zip(plan.cases, results, strict=False))
    # The reports show one video in full: the first that fails, or else the first.
    shown = min(judged, key=lambda case: judged[case].passed, default=None)
    summary = {"verdict": verdict, "message": message} | _findings(plan, judged, shown, answers)
    summary["advice"] = asdict(advised) if advised else None
    records.write_record(run / "summary.json", summary)
    if verdict != "error":
        cards.write(plan, answers, None if answers else message)
    if shown is None:
        report.write_failure(plan, summary)
        write_junit_error(run / "junit.xml", plan.config.name, message)
        return summary
    report.write(plan, summary, shown, judged[shown], answers)
    _write_junit(plan, judged, judged[shown], answers)
    say(overview.closing(plan, summary, judged[shown], answers))
    return summary


def _findings(plan: Plan, judged: dict[Case, Result], shown: Case | None, answers: dict[str, Answer]) -> dict[str, Any]:
    manifests = {}
    for name in plan.stages:
        manifest = plan.run.manifest(name)
        if manifest and not manifest.get("outdated_by"):
            manifests[name] = manifest
    results = {name: manifest["result"] for name, manifest in manifests.items()}
    adapter = results.get("export", {}).get("adapter")
    if adapter:
        adapter = adapter | (results.get("evaluate", {}).get("adapter") or {"good": None})
    return {
        "proves": [name for name, answer in answers.items() if answer.holds],
        "questions": {name: answer.to_dict() for name, answer in answers.items()},
        "scale": plan.config.scale,
        "device": goldens.device_name(plan.config.device),
        "golden": plan.golden,
        "oracle": judged[shown].to_dict() if shown else None,
        "prompts": [
            {"prompt": case.request.prompt, "video": plan.video_of(case).name} | result.to_dict()
            for case, result in judged.items()
        ],
        "generation": results.get("generate"),
        "data": results.get("preprocess", {}).get("account"),
        "stage1": {"updates": results["pretrain"]["updates"]} if "pretrain" in results else None,
        "stage2": results.get("distill", {}).get("counts"),
        "init_from": going_back.record_in(plan.run / "stage2"),
        "adapter": adapter,
        "evaluation": results.get("evaluate", {}).get("rows"),
        "distillation": results.get("evaluate", {}).get("distillation"),
        "attention": plan.attention,
        "seconds": {name: manifest["seconds"] for name, manifest in manifests.items()},
        "notes": plan.notes,
        "read": {part: digest for manifest in manifests.values() for part, digest in manifest["wrote"].items()},
    }


def _write_junit(plan: Plan, judged: dict[Case, Result], shown: Result, answers: dict[str, Answer]) -> None:
    checks = list(shown.checks)
    for name, answer in answers.items():
        # The checks above speak for `sound`, unless a video passed them all and was still unfit to be a golden.
        if name != "sound" or (answer.fails and shown.passed):
            checks.append(Check(name, not answer.fails, "yes" if answer.holds else None, detail=" ".join(answer.why)))
    if len(judged) > 1:
        for case, result in judged.items():
            checks.append(Check(plan.video_of(case).name, result.passed, result.verdict, detail=result.headline()))
    write_junit(replace(shown, checks=checks), plan.run / "junit.xml")
