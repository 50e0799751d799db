from guarded_run.records.folder import RunFolder
from guarded_run.records.output import CappedFile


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
