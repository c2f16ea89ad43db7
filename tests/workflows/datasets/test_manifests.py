import csv
import io
import json
import os
import shutil
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workflows.datasets.helpers import noise, rows_of, run, snapshot, write_clip
from workflows.core.errors import Refusal
from workflows.datasets.manifests import read_dataset
from workflows.datasets.text import tidy

CLIPS = {
    "a cat.mov": 'A cat, "Tom"; it costs ${price} #1',
    "café.mov": "Кошка 猫 🐈\u2028and <b>more</b>",
    "more/dog.mov": "NaN",
}


def table(header, rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def pairs(prefix="", clips=CLIPS):
    return [(prefix + name, caption) for name, caption in clips.items()]


def fastvideo(**extra):
    return json.dumps([{"path": p, "cap": [c, "another"], **extra} for p, c in pairs()], indent=2, ensure_ascii=False)


def finetrainers(name):
    return {"videos.txt": "\n".join(p for p, _ in pairs("videos/")), name: "\n".join(CLIPS.values()) + "\n"}


HEADER = ["file_name", "text"]
WINDOWS = [(p.replace("/", "\\"), c) for p, c in pairs("videos/")]
# name -> (the folder of the clips, the text files)
LAYOUTS = {
    "fastvideo": ("videos", {"videos2caption.json": fastvideo(fps=24.0, resolution={"width": 32}, text="other")}),
    "fastvideo strings": ("videos", {"videos2caption.json": json.dumps([{"path": p, "cap": c} for p, c in pairs()])}),
    "videofolder": ("", {"metadata.csv": table(HEADER, pairs())}),
    "videofolder split": (
        "train",
        {"train/metadata.csv": table(HEADER, pairs()), "test/metadata.csv": "file_name,text\nx.mov,x"},
    ),
    "videofolder jsonl": ("train", {"train/metadata.jsonl": lines({"file_name": p, "text": c} for p, c in pairs())}),
    "diffsynth": ("", {"metadata.csv": table(["video", "prompt"], pairs())}),
    "musubi": (
        "clips",
        {"mine.jsonl": lines({"video_path": f"/gone/set/{p}", "caption": c} for p, c in pairs("clips/"))},
    ),
    **{name: ("videos", finetrainers(name)) for name in ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")},
    "sidecars": ("", {name.replace(".mov", ".txt"): caption + "\n" for name, caption in CLIPS.items()}),
}
SPELLINGS = {
    "semicolons": table(HEADER, pairs(), ";"),
    "tabs": table(HEADER, pairs(), "\t"),
    "all quoted": table(HEADER, pairs(), quoting=csv.QUOTE_ALL),
    "padded": "file_name , text\n" + "".join(f'"{p}" , "{c.replace(chr(34), 2 * chr(34))}" \n' for p, c in pairs()),
    "letter case": table(["File Name", "TEXT"], [(p.upper(), c) for p, c in pairs()]),
    "decomposed": unicodedata.normalize("NFD", table(HEADER, pairs())),
    "no-break space": table(HEADER, [(p.replace(" ", "\xa0"), c) for p, c in pairs()]),
    "blank rows": table(HEADER, pairs()).replace("\n", "\n\n,\n  \n"),
    "title": 'sep=,\nMy clips, "May\nVideo,export\n\n' + table(HEADER, pairs()),
    "other columns": table(["", "Text", "id", "file_name", ""], [(1, c, 2, p, "") for p, c in pairs()]),
    "backslashes": table(HEADER, WINDOWS),
    "drive letter": table(HEADER, [("C:\\Users\\me\\" + p, c) for p, c in WINDOWS]),
    "from above": table(HEADER, pairs("./data/raw/videos/")),
    "own caption name": table(["file_name", "Beschreibung", "split"], [(p, c, "train") for p, c in pairs()]),
    "reversed": table(HEADER, pairs()[::-1]),
    "no header": table(pairs()[0], pairs()[1:]),
    "two files joined": table(HEADER, pairs()[:1]) + "\ufeff" + table(HEADER, pairs()[1:]),
    "litter listed": table(HEADER, [("._a cat.mov", ""), *pairs()]),
    "json in disguise": fastvideo(),
}


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("footage")
    for seed, name in enumerate(CLIPS):
        write_clip(folder / name, noise(seed))
    (folder / "._a cat.mov").write_bytes(b"\0\5\26\7")
    (folder / "._a cat.txt").write_bytes(b"\0\5\26\7")
    return folder


@pytest.fixture
def build(footage, tmp_path):
    def build(files, clips="videos", encoding="utf-8", newline="\n"):
        root = tmp_path / "raw"
        shutil.copytree(footage, root / clips)
        litter = {".DS_Store": "\0", "._metadata.csv": "\0", "__MACOSX/metadata.csv": "\0", "README.txt": "Hello"}
        for name, text in (litter | files).items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(text, encoding, newline=newline)
        return root

    return build


@pytest.fixture(scope="module")
def reference(footage, tmp_path_factory):
    root = tmp_path_factory.mktemp("reference")
    shutil.copytree(footage, root / "raw/videos")
    (root / "raw/videos2caption.json").write_text(fastvideo(), "utf-8")
    assert listed(root / "raw") == pairs()
    return read_dataset(root / "raw").fingerprint()


def listed(root):
    return [(entry.id, entry.caption) for entry in read_dataset(root).entries]


def assert_same_rows(root, reference):
    before = snapshot(root)
    dataset = read_dataset(root)
    assert (sorted(listed(root)), list(dataset.skipped), dataset.fingerprint()) == (pairs(), [], reference)
    assert snapshot(root) == before


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32-be", "\r")]
)
def test_every_layout_gives_the_same_rows(build, reference, layout, encoding, newline):
    clips, files = LAYOUTS[layout]
    assert_same_rows(build(files, clips, encoding, newline), reference)


def test_what_is_listed_is_what_is_encoded(build, tmp_path):
    run(build({"metadata.csv": table(HEADER, pairs())}), tmp_path / "out")
    assert [row[:2] for row in rows_of(tmp_path / "out")] == pairs()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_rows(build, reference, spelling):
    assert_same_rows(build({"Metadata.CSV": SPELLINGS[spelling]}), reference)


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.txt": table(HEADER, pairs(), "\t")},
        {"clips.json": json.dumps({"version": 2, "data": json.loads(fastvideo())})},
        {"clips.json": json.dumps(CLIPS)},
        {"metadata.json": "\n" + lines({"Video": p, "Prompt": c} for p, c in pairs()).replace("\n", "\n\n")},
        {"Videos.TXT": "".join(f'"D:\\set\\{p}"\n\n' for p, _ in WINDOWS), "Prompts.txt": "\n".join(CLIPS.values())},
        {"videos2caption.json": fastvideo(), "metadata.csv": table(HEADER, pairs()[::-1])},
        {
            "videos2caption.json": fastvideo(),
            "validation.json": '[{"path": "café.mov", "cap": "x"}]',
            "notes.json": "{",
        },
    ],
)
def test_other_forms_give_the_same_rows(build, reference, files):
    assert_same_rows(build(files), reference)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text(st.sampled_from("a ,;\t|\"'\n\\${}#é猫"), max_size=12).map(tidy).filter(bool), st.sampled_from(",;\t"))
def test_any_caption_survives_a_spreadsheet(footage, tmp_path_factory, caption, delimiter):
    root = tmp_path_factory.mktemp("sheet")
    (root / "metadata.csv").write_text(table(HEADER, [(footage / "a cat.mov", caption)], delimiter), "utf-8")
    assert listed(root) == [("a cat.mov", caption)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"metadata.csv": "file_name,text,caption\ncafé.mov,a,a\na cat.mov,a,b"},
            r"metadata.csv, line 3.*text and caption",
        ),
        ({"metadata.csv": "file_name,video,text\ncafé.mov,a cat.mov,a"}, "metadata.csv, line 2: the clip is ambiguous"),
        ({"metadata.csv": "file_name,text\ncafé.mov,A cup, steaming"}, "metadata.csv, line 2: 3 cells"),
        ({"metadata.csv": 'file_name,text\ncafé.mov,"A cup\na cat.mov,A cat'}, "metadata.csv, line 2: a quoted cell"),
        ({"metadata.csv": 'file_name,text\ncafé.mov,"A cup\na cat.mov,A cat"'}, "metadata.csv, line 2: a quote opens"),
        ({"metadata.csv": "file_name,label\ncafé.mov,3"}, "metadata.csv, line 2: no clip has a caption"),
        ({"metadata.csv": "file_name,text\ncafé.mov,\na cat.mov, "}, r"(?s)line 3.*No clip has a caption"),
        ({"metadata.csv": "file_name,text\ngone.mov,a"}, r"gone.mov: the file is missing \(metadata.csv, line 2\)"),
        ({"metadata.csv": "file_name,en,de\ncafé.mov,A cup,Eine Tasse"}, r"line 2: .*\(file_name, en, de\)"),
        ({"metadata.csv": "file_name,text\n"}, "metadata.csv, line 1: it lists no clip"),
        ({"metadata.csv": "a,b\n1,2"}, "metadata.csv, line 1: no header"),
        ({"videos2caption.json": "[]"}, "videos2caption.json, line 1: it lists no clip"),
        (
            {"videos2caption.json": '[\n{"path": "café.mov",\n"cap": "a",}]'},
            "videos2caption.json, line 3: not valid JSON",
        ),
        ({"videos2caption.json": '[\n{"path": "café.mov", "cap": {"en": "a"}}]'}, "entry 1: cap must be text"),
        (
            {"videos2caption.json": '[\n\n{"path": "café.mov", "cap": "a", "cap": "b"}]'},
            "entry 1: the caption is ambiguous",
        ),
        ({"x.jsonl": '{"video": "café.mov", "text": "a"}\n{"video": "a', "videos/café.txt": "a"}, "x.jsonl, line 2"),
        (
            {"videos.txt": "café.mov\na cat.mov\n", "prompt.txt": "a\n"},
            r"2 clips.*prompt.txt has 1.*line 2 of videos.txt",
        ),
        ({"videos.txt": "café.mov\na cat.mov", "prompt.txt": "a\n\n\n\n"}, "line 2 of videos.txt"),
        ({"videos.txt": "café.mov\n", "prompt.txt": "a\n\nb\n"}, "line 3 of prompt.txt"),
        ({"videos.txt": "café.mov", "prompt.txt": "a", "captions.txt": "b"}, "captions.txt and .*prompt.txt disagree"),
        (
            {"videos2caption.json": fastvideo(), "metadata.csv": "video,prompt\ncafé.mov,a"},
            "disagree.*metadata.csv, line 2",
        ),
        ({"videos/café.txt": "a", "videos/café.mov.txt": "b"}, "two captions for café.mov"),
        (
            {"videos/café.txt": "a", "old/metadata.csv": "video,prompt\nx.mov,a"},
            "ambiguous.*old/metadata.csv.*café.txt",
        ),
        ({}, "No clip in .* has a caption"),
    ],
)
def test_refusals_name_the_file_and_line(build, files, message):
    with pytest.raises(Refusal, match=message):
        read_dataset(build(files))


def test_a_missing_or_empty_dataset_is_refused(tmp_path):
    with pytest.raises(Refusal, match="does not exist"):
        read_dataset(tmp_path / "gone")
    with pytest.raises(Refusal, match="holds no clips"):
        read_dataset(tmp_path)


def test_naming_the_manifest_settles_an_ambiguity(build):
    root = build({"videos2caption.json": fastvideo(), "metadata.csv": "video,prompt\ncafé.mov,a"})
    assert listed(root / "metadata.csv") == [("café.mov", "a")]
    assert read_dataset(root / "metadata.csv").root == root


@pytest.mark.parametrize(
    ("encoding", "caption"), [("cp1252", "Crème – 5 €"), ("cp1251", "Кот и пёс"), ("gbk", "小猫在睡觉")]
)
def test_a_code_page_is_named_and_never_guessed(build, encoding, caption):
    root = build({"metadata.csv": f"file_name;text\na cat.mov;{caption}"}, encoding=encoding)
    with pytest.raises(Refusal, match=r"line 2: this is not UTF-8.*data\.encoding"):
        read_dataset(root)
    assert [entry.caption for entry in read_dataset(root, encoding).entries] == [caption]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_mark(build, reference, encoding):
    assert_same_rows(build({"metadata.csv": table(HEADER, pairs())}, encoding=encoding), reference)


def test_bad_rows_are_skipped_with_their_line(build):
    rows = [
        ("café.mov", "a"),
        ("gone.mov", "b"),
        ("a cat.mov", ""),
        ("", "c"),
        ("./café.mov", "a"),
        ("x/café.mov", "d"),
    ]
    dataset = read_dataset(build({"metadata.csv": table(HEADER, rows)}))
    assert [entry.id for entry in dataset.entries] == ["café.mov"]
    assert [str(skip) for skip in dataset.skipped] == [
        "gone.mov: the file is missing (metadata.csv, line 3)",
        "a cat.mov: no caption (metadata.csv, line 4)",
        "(no path): the row names no clip (metadata.csv, line 5)",
        "./café.mov: it repeats metadata.csv, line 2 (metadata.csv, line 6)",
        "x/café.mov: the file is missing (metadata.csv, line 7)",
    ]


def test_one_unreadable_caption_file_skips_one_clip(build):
    dataset = read_dataset(build({"videos/café.txt": "a", "videos/a cat.txt": "\0\0\1"}))
    assert [entry.id for entry in dataset.entries] == ["café.mov"]
    assert "a cat.txt, line 1: this is binary data" in dataset.skipped[0].reason


def test_what_is_passed_over_is_named(build, caplog):
    files = {"metadata.csv": "video,prompt\ncafé.mov,a", "metadata.jsonl": "", "videos/café.txt": "b", "x.csv": "\0"}
    assert listed(build(files)) == [("café.mov", "a")]
    assert "metadata.jsonl, line 1" in caplog.text and "café.txt and" in caplog.text


def test_a_list_that_was_printed_into_a_cell_stays_as_typed_with_a_warning(build, caplog):
    caption = "['A cup.', 'A drink.']"
    assert listed(build({"metadata.csv": table(HEADER, [("café.mov", caption)])})) == [("café.mov", caption)]
    assert "every caption is a list that was printed into a cell" in caplog.text


@pytest.mark.parametrize(
    ("answers", "warns"), [(["A cat sleeps.", "A cup steams."], True), (["By me.", "By me."], False)]
)
def test_a_captioners_instruction_is_not_taken_for_the_captions_in_silence(build, caplog, answers, warns):
    rows = [(name, "Say what you see.", text) for name, text in zip(["a cat.mov", "café.mov"], answers, strict=True)]
    root = build({"metadata.csv": table(["video", "prompt", "sampled_frame_caption"], rows)})
    assert [caption for _, caption in listed(root)] == ["Say what you see."] * 2
    assert ("the column 'sampled_frame_caption' differs from row to row" in caplog.text) == warns


def test_a_validation_table_is_left_out_and_named(build):
    root = build({"validation.json": fastvideo()})
    with pytest.raises(Refusal, match=r"Left out, because the name marks validation or test data: validation\.json"):
        read_dataset(root)
    assert listed(root / "validation.json") == pairs()
    (root / "videos2caption.json").write_text(fastvideo(), "utf-8")
    assert "validation.json" in read_dataset(root).notes[0]


def test_names_are_found_under_an_ascii_locale(build):
    code = (
        "import sys; from workflows.datasets.manifests import *; print(ascii(read_dataset(sys.argv[1]).entries[1].id))"
    )
    command = [sys.executable, "-c", code, build({"metadata.csv": table(HEADER, pairs())})]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert subprocess.check_output(command, env=ascii_only, text=True).strip() == ascii("café.mov")


def test_a_blank_caption_line_does_not_shift_the_others(build):
    root = build({"videos.txt": "a cat.mov\ncafé.mov\nmore/dog.mov\n", "prompt.txt": "cat\n\ndog\n"})
    assert listed(root) == [("a cat.mov", "cat"), ("more/dog.mov", "dog")]


def test_a_clip_with_two_captions_gives_two_rows_in_the_manifests_order(build):
    root = build({"metadata.csv": table(HEADER, [("café.mov", "b"), ("café.mov", "a")])})
    assert listed(root) == [("café.mov#2", "b"), ("café.mov", "a")]


def test_linked_clips_keep_their_own_names(footage, tmp_path):
    (tmp_path / "kitten.mov").symlink_to(footage / "a cat.mov")
    (tmp_path / "kitten.txt").write_text("a")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert listed(tmp_path) == [("kitten.mov", "a")]


def test_the_fingerprint_follows_bytes_and_captions(build):
    root = build({"metadata.csv": table(HEADER, pairs())})
    seen = {read_dataset(root).fingerprint()}
    write_clip(root / "videos/café.mov", noise(9))
    seen.add(read_dataset(root).fingerprint())
    (root / "metadata.csv").write_text(table(HEADER, zip(CLIPS, reversed(CLIPS.values()), strict=True)), "utf-8")
    seen.add(read_dataset(root).fingerprint())
    assert len(seen) == 3


def test_the_real_clips(real_clips):
    dataset = read_dataset(real_clips)
    assert [entry.id for entry in dataset.entries] == ["cat.mp4", "dog.mp4", "whale.mp4", "car.mp4", "robot.mp4"]
    assert (dataset.layout, dataset.skipped) == ("videos2caption.json", [])


def test_checking_a_dataset_does_not_import_torch():
    code = "import sys, workflows.datasets.clips, workflows.datasets.folder; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
