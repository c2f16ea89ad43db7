import hashlib
import os

from workflows.core import records


def test_a_large_file_is_read_once_however_often_it_is_linked(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LINK_ABOVE_BYTES", 4)
    reads, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: reads.append(1) or file_digest(*given))
    (base := tmp_path / "base").write_bytes(b"weights")
    first = records.file_hash(base)
    for name in ("teacher", "student"):
        os.link(base, tmp_path / name)
        assert records.file_hash(tmp_path / name) == first
    assert len(reads) == 1
    base.write_bytes(b"other weights")
    assert records.file_hash(base) != first
