from guarded_run.reading.origins import Layout
from guarded_run.records.folder import RunFolder
from guarded_run.records.output import CappedFile, OutputCopies


def test_a_copy_keeps_its_start_and_its_end(tmp_path):
    folder = RunFolder(tmp_path)
    folder.attempt(1).mkdir()
    copy = CappedFile(folder.output(1))
    for number in range(1000):
        copy.write(b"line %d\n" % number, 100)
    kept = b"".join(part.read_bytes() for part in folder.output_parts(1))
    assert kept.startswith(b"line 0\nline 1\n")
    assert kept.endswith(b"line 998\nline 999\n")
    assert len(kept) <= 300
    assert all(line.startswith(b"line ") for line in kept.splitlines())


def test_a_flood_keeps_the_first_and_last_lines_of_a_rank(tmp_path):
    copies = OutputCopies(RunFolder(tmp_path), 1, Layout())
    copies.write("stdout", b"[rank3]: first\n")
    for _ in range(100):
        copies.write("stdout", b"[rank4]: " + b"x" * 300_000 + b"\n")
    copies.write("stdout", b"[rank3]: last\n")
    copies.sort(at_once=True)
    assert (tmp_path / "attempt-1/rank-3.log").read_bytes() == b"[rank3]: first\n[rank3]: last\n"
