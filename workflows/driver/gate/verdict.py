"""The end of a run: judge the video or record it, and write the summary, the report and the JUnit file."""

import shlex
from pathlib import Path
from typing import Any

import oracle
from oracle.files import say
from oracle.golden import DegenerateClip, record
from oracle.report import Text, write_html, write_junit, write_junit_error
from oracle.result import Result
from workflows.core import records
from workflows.core.errors import RunError
from workflows.driver.gate import goldens, report
from workflows.stages.chain import STAGES
from workflows.stages.plan import Plan

EXIT_STATUS = {"pass": 0, "recorded": 0, "fail": 1, "error": 3}
OUTPUTS = ("summary.json", "report.html", "junit.xml")


def judge(plan: Plan) -> dict[str, Any]:
    config, video = plan.config, plan.config.video
    golden = Path(plan.golden) if plan.golden else None

    def check(reference: Path | None) -> Result:
        return oracle.check(
            plan.run.video, reference, frames=video.num_frames, size=(video.width, video.height), fps=video.fps
        )

    if golden is None:
        result = check(None)
        return _finish(plan, result.verdict, "Judged without a golden: only degenerate video can fail.", result)
    if not config.oracle.write_reference:
        result = check(golden)
        return _finish(plan, result.verdict, f"Judged against {golden}.", result)

    result = check(None)
    try:
        if not result["geometry"].passed:
            raise DegenerateClip(f"{plan.run.video} is not {video}, and was not recorded as the golden.")
        replaced = golden.exists()
        calibration = record(plan.run.video, golden, goldens.provenance(plan), config.oracle.good)
    except DegenerateClip as error:
        return _finish(plan, "fail", str(error), result, by_oracle=False)
    review = f" {golden.stem}.review.png beside it shows it next to the previous one." if replaced else ""
    message = f"Recorded {golden}. Look at it before you commit it.{review} {calibration.summary()}"
    return _finish(plan, "recorded", message, check(golden))


def of_error(error: RunError) -> str:
    return "fail" if error.exit_status == 1 else "error"


def report_failure(plan: Plan, error: RunError) -> None:
    _finish(plan, of_error(error), str(error), None, by_oracle=False)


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
    records.write_record(run / "summary.json", summary | {"verdict": "stale", "message": message, "oracle": None})
    return True


def _finish(plan: Plan, verdict: str, message: str, result: Result | None, by_oracle: bool = True) -> dict[str, Any]:
    run = plan.run
    manifests = {name: each for name in plan.stages if (each := run.manifest(name)) and not each.get("outdated_by")}
    results = {name: manifest["result"] for name, manifest in manifests.items()}
    summary = {
        "verdict": verdict,
        "message": message,
        "scale": plan.config.scale,
        "device": goldens.device_name(plan.config.device),
        "golden": plan.golden,
        "oracle": None if result is None else result.to_dict(),
        "generation": results.get("generate"),
        "data": results.get("preprocess", {}).get("account"),
        "stage1": {"updates": results["pretrain"]["updates"]} if "pretrain" in results else None,
        "stage2": results.get("distill", {}).get("counts"),
        "evaluation": results.get("evaluate", {}).get("rows"),
        "distillation": results.get("evaluate", {}).get("distillation"),
        "attention": plan.attention,
        "seconds": {name: manifest["seconds"] for name, manifest in manifests.items()},
        "notes": plan.notes,
        "read": {part: digest for manifest in manifests.values() for part, digest in manifest["wrote"].items()},
    }
    records.write_record(run / "summary.json", summary)
    write_html(
        result,
        run / "report.html",
        title=f"{plan.config.name}, scale={plan.config.scale}",
        caption=plan.prompt,
        sections=report.sections(run, summary),
        verdict=verdict,
    )
    if result is not None and by_oracle:
        write_junit(result, run / "junit.xml")
    else:
        write_junit_error(run / "junit.xml", plan.config.name, message)
    if result is not None:
        table = f"\n{result.table()}\n" if result.verdict == verdict else ""
        say(f"{table}\n{message}\nReport: {run / 'report.html'}\nVerdict: {verdict}")
    return summary
