"""Whether a student is good, and the watch on it, from clips of the toy world that stand in for samples."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from oracle.sets import broken
from oracle.sets.paired import MEASURES, compare
from workflows.evaluation import early_stopping, good
from workflows.evaluation.samples import Measurer
from workflows.evaluation.scores import merit, score
from workflows.toy import checker, dots

SCENES, SEEDS = dots.HELD_OUT[:8], 3


def flawed(share):
    def draw(scene, random):
        sites = random.choice(scene.choices, 16)
        if random.random() < share:
            sites[0] = scene.choices[:2].mean(0)
        return dots.render(sites, dots.DIRECTIONS[scene.direction])

    return draw


MODELS = {
    "right": lambda scene, random: scene.draw(random),
    "flawed": flawed(0.7),
    "hazy": lambda scene, random: gaussian_filter(scene.draw(random), (0, 3, 3, 0)),
    "collapsed": lambda scene, random: scene.draw(np.random.default_rng(0)),
    "frozen": lambda scene, random: scene.draw(random)[[4] * 9],
    "deaf": lambda scene, random: dots.MIXED[random.integers(len(dots.MIXED))].draw(random),
    "backwards": lambda scene, random: scene.draw(random)[::-1],
    "four clips": lambda scene, random: SCENES[pick := random.integers(4)].draw(np.random.default_rng(pick)),
    "black": lambda scene, random: np.zeros_like(scene.draw(random)),
    "one frame": lambda scene, random: scene.draw(random)[:1],
    "pink": lambda scene, random: scene.draw(random) // 4 + np.array([190, 20, 150], np.uint8),
}


@cache
def samples(model, seed, checks, scenes):
    random, measure = np.random.default_rng(seed), Measurer(checker=checker.check if checks else None)
    return {s.caption: [measure(MODELS[model](s, random), s.caption) for _ in range(SEEDS)] for s in SCENES[:scenes]}


def corrected(base, level, local=1.0, seed=0):
    """As if the teacher's corrections of these samples were about so large."""
    random = np.random.default_rng(seed)
    values = {
        name: {prompt: factor * random.lognormal(0, 0.15, SEEDS) for prompt in base.values["edges"]}
        for name, factor in (("correction", level), ("local_correction", local))
    }
    return replace(base, values=base.values | values)


def damaged(base, fault, count):
    return replace(base, faults=Counter({broken.INTACT: base.faults.total() - count, fault: count}))


@cache
def scores(model, seed=1, checks=False, scenes=8):
    return score(samples(model, seed, checks, scenes), samples("right", 0, checks, scenes))


def judge(student, baseline="hazy", unproved=None, **kind):
    return good.conclusion(scores("right", 0, **kind), scores(baseline, 2, **kind), scores(student, **kind), unproved)


def failing(found):
    return {name for name, measure in found["measures"].items() if measure["status"] == "FAIL"}


@pytest.mark.parametrize("checks", [False, True])
def test_a_student_that_draws_as_its_teacher_does_is_good(checks):
    found = judge("right", "flawed" if checks else "hazy", checks=checks)
    assert (found["good"], found["worked"], failing(found)) == (True, True, set())


@pytest.mark.parametrize(
    ("student", "measure", "words"),
    [
        ("hazy", "edges", "blurred or hazy"),
        ("collapsed", "diversity", "the same at every seed"),
        ("frozen", "motion", "frozen"),
        ("deaf", "prompt_following", "the same for every prompt"),
        ("pink", "colour_distance", "of other colours"),
        ("pink", "feature_distance", "unlike the teacher's as a set"),
        ("backwards", "heading", "moving the wrong way"),
        ("four clips", "distinctness", "repeated from prompt to prompt"),
    ],
)
def test_each_fault_fails_its_own_measure_without_the_checker(student, measure, words):
    found = judge(student)
    assert (found["good"], found["worked"]) == (False, False)
    assert measure in failing(found) and words in " ".join(found["findings"])


def test_no_pixel_measure_sees_one_blended_dot_so_only_the_checker_answers():
    assert judge("flawed", "flawed")["good"] is None
    found = judge("flawed", "flawed", checks=True)
    assert failing(found) == {"accuracy"} and "no better than the undistilled teacher" in found["findings"][-1]


def test_a_student_within_the_limits_fails_if_the_baseline_falls_short_and_is_no_worse():
    teacher = scores("right", 0)

    def softer(factor):
        return replace(
            teacher, values=teacher.values | {"edges": {p: x * factor for p, x in teacher.values["edges"].items()}}
        )

    assert good.conclusion(teacher, softer(0.8), softer(0.8), None)["good"] is False
    assert good.conclusion(teacher, softer(0.7), softer(0.9), None)["good"] is True
    alike = good.conclusion(teacher, softer(0.97), softer(0.97), None)
    assert (alike["good"], alike["gap_closed"], "no measure tells" in alike["unproved"]) == (None, None, True)


@pytest.mark.parametrize(
    ("baseline", "student", "answer", "closed"),
    [
        (4.0, 1.0, True, 1.0),  # Ghosts need more correction.
        (4.0, 2**0.5, True, 0.75),
        (4.0, 1.85, None, 0.56),
        (4.0, 3.6, False, 0.08),
        (4.0, 8.0, False, -0.5),
        (0.37, 0.38, False, 0.03),  # Haze needs less.
        (0.37, 1.22, True, 0.8),  # Sharper than its teacher.
        (0.7, 1.4, None, 0.06),
        (0.7, 2.6, False, -1.68),
    ],
)
def test_the_answer_follows_the_share_of_the_gap_in_correction(baseline, student, answer, closed):
    rows = [corrected(scores("right", seed), level, seed=seed) for seed, level in enumerate((1, baseline, student))]
    found = good.conclusion(*rows, None)
    low, high = found["gaps"]["correction"]["interval"]
    assert (found["good"], low < closed < high, low < found["gap_closed"] < high) == (answer, True, True)


def test_a_baseline_that_the_checker_finds_right_leaves_nothing_to_prove():
    rows = [corrected(scores("right", seed, True), level, seed=seed) for seed, level in enumerate((1, 2, 2))]
    assert good.conclusion(*rows, None)["good"] is None


def test_a_useless_baseline_does_not_make_a_poor_student_good():
    teacher, useless = corrected(scores("right", 0), 1), corrected(scores("hazy", 2), 500, seed=1)
    found = good.conclusion(teacher, useless, corrected(scores("right"), 4, local=4, seed=2), None)
    assert (found["gap_closed"] > 0.7, failing(found)) == (True, {"local_correction"})


@pytest.mark.parametrize(
    ("fault", "ours", "theirs", "answer"),
    [
        (broken.BLANK, 2, 0, False),
        (broken.BLANK, 1, 0, None),
        (broken.NOT_FINITE, 1, 0, False),
        (broken.FROZEN, 1, 0, True),
        (broken.FROZEN, 2, 0, None),
        (broken.FROZEN, 12, 0, False),
        (broken.FROZEN, 6, 6, True),
        (broken.FROZEN, 13, 13, None),
    ],
)
def test_broken_samples_are_held_to_the_teachers_share(fault, ours, theirs, answer):
    teacher, student = damaged(scores("right", 0), fault, theirs), damaged(scores("right"), fault, ours)
    assert good.conclusion(teacher, scores("hazy", 2), student, None)["good"] is answer


def test_a_teacher_that_freezes_does_not_excuse_a_student_that_goes_black():
    teacher, student = damaged(scores("right", 0), broken.FROZEN, 4), damaged(scores("right"), broken.BLANK, 4)
    assert "(4 blank)" in good.conclusion(teacher, scores("hazy", 2), student, None)["findings"][0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("model", ["black", "one frame"])
def test_what_is_no_video_fails_and_as_a_teacher_proves_nothing(model):
    alike = score(*[samples(model, 0, False, 8)] * 2)
    assert good.conclusion(alike, alike, alike, None)["unproved"] == "100% of the teacher's own videos are broken"
    assert judge("black")["good"] is False


def test_a_correction_that_is_not_finite_is_no_evidence():
    teacher, baseline = corrected(scores("right", 0), 1), corrected(scores("right", 2), 4, seed=1)
    assert good.conclusion(teacher, baseline, corrected(scores("right"), np.nan), None)["good"] is None


def test_too_few_prompts_prove_nothing_and_still_catch_a_fault():
    why = good.why_unproved(unseen=3, seeds=SEEDS)
    assert (judge("right", unproved=why, scenes=3)["good"], judge("frozen", unproved=why, scenes=3)["good"]) == (
        None,
        False,
    )
    assert good.why_unproved(6, 1) and not good.why_unproved(6, 2)
    assert judge("right", scenes=1)["good"] is None
    assert "motion" in failing(judge("frozen", scenes=1))


@pytest.mark.parametrize(("teachers", "counts"), [(0.4, False), (0.85, True)])
def test_nearness_to_training_clips_counts_only_for_a_teacher_that_memorises(teachers, counts):
    def near(base, fidelity):
        return replace(base, values=base.values | {"fidelity": {s.caption: np.full(SEEDS, fidelity) for s in SCENES}})

    teacher = near(scores("right", 0), teachers)
    assert good.conclusion(teacher, teacher, near(scores("right"), teachers - 0.2), None)["good"] is (
        False if counts else None
    )
    assert good.conclusion(teacher, teacher, near(scores("hazy"), 0.9), None)["worked"] is False


def test_which_of_a_captions_clips_a_memorising_model_picks_is_no_fault():
    sharp = SCENES[0].draw(np.random.default_rng(0))
    clips = {"sharp": sharp, "soft": gaussian_filter(SCENES[1].draw(np.random.default_rng(1)), (0, 2, 2, 0)) // 2}
    measure, random = partial(Measurer(), clips=list(clips.values())), np.random.default_rng(0)

    def drawn(*names, noise=14):
        videos = ((clips[name] + random.normal(0, noise, sharp.shape)).clip(0, 255).astype(np.uint8) for name in names)
        # So much grain on the soft clip would count as noise.
        return {"two": [measure(video, "two") | {"fault": broken.INTACT} for video in videos]}

    teacher = drawn(*["sharp"] * 5, "soft", "soft")
    theirs, unlucky, collapsed = (
        score(x, teacher) for x in (teacher, drawn(*["soft"] * 7), {"two": teacher["two"][:1] * 7})
    )
    assert theirs.memorises and good.conclusion(theirs, unlucky, unlucky, "few")["worked"]
    assert failing(good.conclusion(theirs, theirs, collapsed, "few")) == {"diversity"}


def test_the_interval_is_students_t_and_a_doubtful_loss_is_not_a_failure():
    accuracy = next(measure for measure in MEASURES if measure.name == "accuracy")
    finding = compare(accuracy, np.array([0.0, 0, 1, 1, 1, 1]), np.ones(6))
    assert (finding.mean, finding.high - finding.mean) == pytest.approx((-1 / 3, 2.5706 * 0.21082), abs=1e-4)
    assert finding.status == "unclear"


def validations(*models):
    teacher, start = scores("right", 0), scores("hazy", 2)
    return [early_stopping.assess(step, scores(model), teacher, start) for step, model in enumerate(models, 1)]


def test_validation_stops_only_what_is_worse_than_its_start_twice_running():
    assert early_stopping.reason_to_stop(validations("hazy", "hazy", "hazy"), 2) is None
    assert early_stopping.reason_to_stop(validations("collapsed", "right", "collapsed"), 2) is None
    assert early_stopping.reason_to_stop(validations("collapsed", "collapsed"), 0) is None
    assert "the same at every seed" in early_stopping.reason_to_stop(validations("right", "collapsed", "collapsed"), 2)


def test_the_best_is_the_latest_of_those_nearest_the_teacher():
    assert early_stopping.best(validations("hazy", "right", "right", "frozen")).step == 3


def with_edges(base, factor):
    edges = {prompt: factor * (values + 1) - 1 for prompt, values in base.values["edges"].items()}
    return replace(base, values=base.values | {"edges": edges})


@pytest.mark.parametrize(("sharpness", "is_good"), [(1.0, True), (1.15, True), (1.6, None), (2.5, False)])
def test_a_student_that_is_far_sharper_than_its_teacher_has_not_closed_the_gap(sharpness, is_good):
    teacher, baseline = scores("right", 0), with_edges(scores("right", 2), 0.8)
    student = with_edges(scores("right"), sharpness)
    assert good.conclusion(teacher, baseline, student, None)["good"] is is_good
    assert (merit(student, teacher) > merit(baseline, teacher)) == bool(is_good)
