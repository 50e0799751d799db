import os

from guarded_run.process.tail import Tail


def news(tail):
    tail.discover()
    return b"".join(data for _, _, data in tail.sweep())


def test_only_what_is_written_from_now_on_is_read(tmp_path):
    (tmp_path / "old.log").write_bytes(b"earlier attempt\n")
    os.mkfifo(tmp_path / "pipe.log")
    (tmp_path / "folder.log").mkdir()
    tail = Tail([f"{tmp_path}/*.log"])
    assert news(tail) == b""
    with open(tmp_path / "old.log", "ab") as file:
        file.write(b"more\n")
    assert news(tail) == b"more\n"
    (tmp_path / "new.log").write_bytes(b"x" * (3 << 20))
    assert news(tail) == b"x" * (3 << 20)
    assert news(tail) == b""


def test_a_rewritten_file_is_read_from_its_start_even_if_it_is_longer(tmp_path):
    (tmp_path / "a.log").write_bytes(b"first\n")
    tail = Tail([f"{tmp_path}/a.log"])
    (tmp_path / "a.log").write_bytes(b"second and longer\n")
    assert news(tail) == b"second and longer\n"
