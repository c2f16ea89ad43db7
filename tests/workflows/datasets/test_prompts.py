import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.workflows.datasets.helpers import GEOMETRY, noise, write_clip
from workflows.core.errors import Refusal
from workflows.datasets import images
from workflows.datasets.encoded import SHARD_PROMPTS, EncodedTexts
from workflows.datasets.prompts import Request, read_prompts, read_requests
from workflows.datasets.text import MAX_CHARACTERS

KITE, SIGN = "A kite rises, slowly.", 'A sign says "open".'
QUOTED = '"A kite rises, slowly."', '"A sign says ""open""."'
FILES = {
    "lines.txt": f"\ufeff{KITE}\r\n\r\n  {SIGN}\r\n",
    "list.json": json.dumps([KITE, None, SIGN]),
    "fastvideo.json": json.dumps({"data": [{"caption": KITE, "steps": 4}, {"caption": SIGN}]}, indent=2),
    "misnamed.txt": json.dumps({"data": [{"caption": KITE}, {"caption": SIGN}]}, indent=2),
    "under_a_key.json": json.dumps({"name": "mine", "Prompts": [KITE, SIGN]}),
    "vbench.json": json.dumps([{"prompt_en": each, "dimension": ["color"]} for each in (KITE, SIGN)]),
    "by_file.json": json.dumps({"a.mp4": KITE, "b.mp4": SIGN}),
    "records.JSONL": "".join(json.dumps({"id": 1, "Prompt": each}) + "\n\n" for each in (KITE, SIGN)),
    "texts.jsonl": f"{json.dumps(KITE)}\n{json.dumps(SIGN)}",
    "comma.csv": "id,prompt,negative_prompt\n1,{},ugly\n,,\n2,{},\n".format(*QUOTED),
    "titled.csv": "My prompts;\n\nTEXT;seed\n{};1\n{};2\n".format(*QUOTED),
    "one_column.csv": f"prompt\n{KITE}\n{QUOTED[1]}\n",
    "no_header.csv": f"{KITE}\n{QUOTED[1]}\n",
    "excel.txt": f"id\tcaption\n1\t{KITE}\n2\t{QUOTED[1]}\n",
    "pairs.txt": "image,prompt\na.png,{}\nb.png,{}\n".format(*QUOTED),
    "musubi.txt": f"# prompt 1\n{KITE} --w 640 --h 480 --n blurry, dark\n\n# prompt 2\n{SIGN} --d 1\n",
    "list.yaml": f"# Mine\n- {KITE}\n- {SIGN}\n",
    "records.yml": f"prompts:\n  - prompt: {KITE}\n    seed: 1\n  - prompt: >\n      {SIGN}\n",
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_prompts(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_prompts(tmp_path / name) == [KITE, SIGN]


def test_a_line_that_starts_with_a_bracket_is_a_prompt(tmp_path):
    (tmp_path / "p.txt").write_text("[close-up] a cat\n{subject} runs, text\n")
    assert read_prompts(tmp_path / "p.txt") == ["[close-up] a cat", "{subject} runs, text"]


def test_comments_and_options_that_are_left_out_are_named(tmp_path, caplog):
    (tmp_path / "p.txt").write_text(FILES["musubi.txt"])
    read_prompts(tmp_path / "p.txt")
    assert "left out 2 comment lines" in caplog.text and "(--w, --h, --n, --d)" in caplog.text


def test_musubis_option_gives_the_image(tmp_path):
    (tmp_path / "a kite.png").touch()
    (tmp_path / "p.txt").write_text(f"{KITE} --w 640 --i a kite.png --h 480\n")
    assert read_requests(tmp_path / "p.txt") == [Request(KITE, str(tmp_path / "a kite.png"))]


def test_a_row_with_a_clip_and_no_image_starts_at_the_clips_first_frame(tmp_path):
    clip = write_clip(tmp_path / "validation_dataset/kite.mov", noise(0))
    (tmp_path / "sign.png").touch()
    rows = [
        {"caption": KITE, "image_path": None, "video_path": "validation_dataset/kite.mov"},
        {"caption": SIGN, "image_path": "sign.png", "video_path": "validation_dataset/kite.mov"},
    ]
    (tmp_path / "validation.json").write_text(json.dumps({"data": rows}))
    requests = read_requests(tmp_path / "validation.json")
    assert requests == [Request(KITE, str(clip)), Request(SIGN, str(tmp_path / "sign.png"))]
    assert np.array_equal(images.load(requests[0].image, GEOMETRY), noise(0)[0])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.txt", " \n\n", "holds no prompt"),
        ("p.json", "[]", "holds no prompt"),
        ("p.csv", "prompt,seed\n", "holds no prompt"),
        ("p.json", '["a",\n"b"', "line 2: not valid JSON"),
        ("p.json", '[{"title": "a"}]', r"none of the fields \(title\)"),
        ("p.json", '["\\ud800"]', "not valid Unicode"),
        ("p.csv", "1,a cat\n2,a dog\n", "no header says which column"),
        ("p.csv", "prompt,text\na cat,a dog\n", "line 2: the prompt is ambiguous"),
        ("p.csv", "image\na.png\nb.png\n", r"line 2: none of the fields \(image\) gives a prompt"),
        ("p.txt", "a.png,a cat\nb.png,a dog\n", "line 1: .* starts with a file's name"),
        ("p.txt", "prompts:\n  - a cat\n  - a dog\n", r"name the file \.yaml"),
        ("p.yaml", "a cat\na dog\n", "is not a YAML list"),
        ("p.yaml", "- close-up: a cat\n", "put it in quotes"),
        ("p.yaml", '- a cat\n- "a dog\n', "line 3: not valid YAML"),
        ("p.toml", 'prompts = ["a cat"]\n', r"\.toml files are not read"),
        pytest.param("p.txt", "a\n" + "b" * (MAX_CHARACTERS + 1), "line 2: .* the limit is 100,000", id="long"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(Refusal, match=cause):
        read_prompts(tmp_path / name)


PIECES = [
    *(each.encode() for each in '[]{}:,;"\t\n\r \\é1-#&*!'),
    b'"prompt"',
    b"prompt",
    b"null",
    b"\xff",
    b"\0",
    b"\\ud800",
]


@seed(0)
@settings(max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(PIECES), max_size=25).map(b"".join) | st.binary(),
    st.sampled_from(["txt", "json", "csv", "yaml"]),
)
def test_any_bytes_give_prompts_or_a_refusal(tmp_path, content, suffix):
    (file := tmp_path / f"p.{suffix}").write_bytes(content)
    try:
        prompts = read_prompts(file)
    except Refusal as refusal:
        assert file.name in str(refusal)
    else:
        assert prompts and all(each.strip() == each and each.encode() for each in prompts)


def test_prompts_are_encoded_once_and_a_damaged_shard_again(tmp_path):
    texts, calls = [f"prompt {number}" for number in range(2 * SHARD_PROMPTS + 1)], []

    def encoded(key="encoder"):
        cache = EncodedTexts(tmp_path, key, ["text"])
        encoder = nullcontext(lambda text: calls.append(text) or {"text": torch.tensor([int(text[7:]) / 8 + 0.1])})
        cache.add(cache.missing(texts * 2), encoder)
        return cache

    encoded()
    assert (encoded()[texts[5]]["text"], calls) == (torch.tensor([5 / 8 + 0.1]), texts)
    min(tmp_path.iterdir(), key=lambda path: path.stat().st_size).write_bytes(b"cut")
    assert len(encoded()) == len(texts) and calls[len(texts) :] == texts[-1:]
    encoded("another")
    assert len(calls) == 2 * len(texts) + 1
