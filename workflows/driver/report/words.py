"""What the words in a report mean. A page defines only those that it uses."""

from collections.abc import Iterable

from oracle.judge import meanings
from oracle.report import page as html
from workflows.evaluation import first_frame, signature

MODELS = {
    "Teacher": "The slow model that is distilled.",
    "Student": "A copy of the teacher that was trained to make such videos in a few calls.",
    "Teacher, few steps": "The teacher with no distillation, in the student's calls. The student has to beat it.",
    "Model call": "One pass through the transformer. With guidance, a step takes two.",
}
QUESTIONS = {
    "Sound": "One video of the student is intact, and matches the golden if there is one.",
    "Trained": "Stage 2, the distillation, really changed the weights.",
    "Good": "Over many prompts, the student is close to the teacher, and clearly beats the teacher in few steps.",
    "Golden": "A reference video that an earlier run saved, with the limits that a new video must keep.",
}
EVIDENCE = {
    "Correction": "How much the teacher would change a video if it saw it under noise, over what its own videos need. "
    "Ghosts and blends need more, and haze needs less, so 1 is best.",
    "Local correction": "How far the places that need the most correction stand out from the rest, over the teacher's. "
    "A ghost or a wrong detail raises it, and a texture over the whole picture does not.",
}
CHECKER = {"Checker": "A program that reads a video of the toy world, and says whether it shows what its prompt asks."}
MEASURES = {
    "calls": "Model calls for one video.",
    "seconds": "The transformer's time for one video. Encoding the text and decoding are not counted.",
    "correction": EVIDENCE["Correction"],
    "local_correction": EVIDENCE["Local correction"],
    "local": EVIDENCE["Local correction"],
    "broken": "The share of videos that are blank, noise, frozen, flashing or incoherent, each judged alone.",
    "heading": "Whether the picture moves the way that it does in the teacher's videos of that prompt.",
    "distinctness": "How far a video is from the nearest one of another prompt, against the teacher's.",
    "accuracy": "The share of videos that the checker finds right.",
    "entropy": "How much the things that a prompt leaves open vary from seed to seed, in bits. 0 means not at all.",
    "fidelity": "How like the nearest training clip with that caption a video is (MS-SSIM). 1 means identical.",
    "± s.e.": "The standard error of the fidelity.",
    "coverage": "The share of those training clips that are the nearest to some video.",
    "diversity": "How much videos of one prompt differ from seed to seed.",
    "edges": "How sharp the frames are, against the teacher's.",
    "motion": "How much changes from frame to frame, against the teacher's.",
    "saturation": "How vivid the colours are, against the teacher's.",
    "colour_distance": "How much further the colours are from the teacher's than the teacher's are from each other.",
    "prompt_following": "How much a video depends on its prompt, against the teacher's.",
    "prompt match": "How well a text-and-image model finds that the frames fit the prompt.",
    "feature_distance": "How far the whole set is from the teacher's, as a share of the teacher's own spread.",
    "kernel distance": "How far the whole set of videos is from the teacher's, in an image model's features (KID).",
    "consistency": "How much the subject stays the same from frame to frame.",
    "image_distance": "How far the first frames are from the image that the video starts from.",
    "departure": "How far the video gets from its start, against the teacher's.",
}


def of_measures(names: Iterable[object]) -> str:
    used = {str(name).replace("prompt_match", "prompt match") for name in names}
    return html.definitions({name: meaning for name, meaning in MEASURES.items() if name in used})


def of_checks(names: Iterable[str]) -> str:
    known = meanings.MEANINGS | first_frame.MEANINGS | signature.MEANINGS
    return html.definitions({name: known[name] for name in names if name in known})
