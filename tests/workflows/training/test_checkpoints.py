import errno
import json

import pytest
import safetensors.torch
import torch

from workflows.core.errors import Refusal, RunError
from workflows.runtime.world import World
from workflows.training import checkpoints

WORLD = World(torch.device("cpu"))


def save(folder, step, keep=5):
    checkpoints.save(folder, step, {"student": step}, {"w": torch.full((300,), float(step))}, keep, WORLD)


def newest_value(folder):
    state = {"w": torch.zeros(300)}
    checkpoints.latest(folder).load(state)
    return state["w"][0].item()


def test_latest_is_the_highest_whole_one(tmp_path):
    for step in (9, 10, 11):
        save(tmp_path, step)
    (tmp_path / "checkpoint-11" / "checkpoint.json").unlink()
    assert (checkpoints.latest(tmp_path).updates, newest_value(tmp_path)) == ({"student": 10}, 10)


@pytest.mark.parametrize("damage", [lambda data: data[:-4], lambda data: data[:-1] + b"\x01", lambda data: b""])
@pytest.mark.parametrize("pattern", ["*.safetensors", "*.json"])
def test_a_damaged_newest_one_loses_nothing_older(tmp_path, damage, pattern):
    save(tmp_path, 1)
    save(tmp_path, 3)
    file = next((tmp_path / "checkpoint-3").glob(pattern))
    file.write_bytes(damage(file.read_bytes()))
    assert newest_value(tmp_path) == 1
    save(tmp_path, 2, keep=2)
    assert list(checkpoints.numbered(tmp_path)) == [3, 2, 1]


def test_only_the_last_few_of_ours_are_kept(tmp_path):
    (tmp_path / "checkpoint-0").mkdir()
    for step in range(1, 5):
        save(tmp_path, step, keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-0", "checkpoint-3", "checkpoint-4"]


def test_a_full_disk_loses_nothing_older(tmp_path, monkeypatch):
    save(tmp_path, 1, keep=1)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save", full)
    with pytest.raises(RunError, match="No space left"):
        save(tmp_path, 2, keep=1)
    assert ([path.name for path in tmp_path.iterdir()], newest_value(tmp_path)) == (["checkpoint-1"], 1)


def test_a_checkpoint_holds_no_pickle(tmp_path):
    save(tmp_path, 1)
    assert {path.suffix for path in (tmp_path / "checkpoint-1").iterdir()} == {".json", ".safetensors"}


def test_a_large_state_is_written_a_file_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "FILE_BYTES", 1000)
    state = {name: torch.full((600,), float(index)) for index, name in enumerate("abc")}
    checkpoints.save(tmp_path, 1, {}, state, 1, WORLD)
    loaded = {name: torch.empty(600) for name in state}
    checkpoints.latest(tmp_path).load(loaded)
    assert len(list((tmp_path / "checkpoint-1").glob("*.safetensors"))) == 3
    torch.testing.assert_close(loaded, state)


def test_a_missing_tensor_is_an_error(tmp_path):
    save(tmp_path, 1)
    with pytest.raises(RunError, match="other"):
        checkpoints.latest(tmp_path).load({"other": torch.zeros(300)})


def test_a_later_format_is_refused_not_passed_over(tmp_path):
    save(tmp_path, 1)
    manifest = tmp_path / "checkpoint-1" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(Refusal, match="version 2"):
        checkpoints.latest(tmp_path)


def test_a_rank_sums_its_own_files_and_none_is_left_to_rank_0(tmp_path, monkeypatch):
    real, summed = checkpoints._checksums, []
    monkeypatch.setattr(checkpoints, "_checksums", lambda files: summed.append(real(files)) or summed[-1])
    checkpoints.save(tmp_path, 1, {}, {"weight": torch.ones(3)}, 1, World(torch.device("cpu")))
    assert [len(each) for each in summed] == [1, 0]
