import subprocess
import sys

import pytest

from gpupca.io.atomic import atomic_path


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure):
    target = tmp_path / "out"
    target.write_text("old")

    def write():
        with atomic_path(target) as temporary:
            temporary.write_text("half")
            raise failure

    with pytest.raises(failure):
        write()
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == "old"


def test_a_link_and_permissions_survive(tmp_path):
    target, link = tmp_path / "out", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    with atomic_path(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o640)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"), atomic_path(tmp_path / "absent" / "x"):
        pass


WRITER = """
import sys
from gpupca.io.atomic import atomic_path
with atomic_path(sys.argv[1]) as temporary:
    temporary.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_what_a_killed_writer_left_is_removed_and_a_running_one_is_left_alone(tmp_path, killed):
    command = [sys.executable, "-c", WRITER, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        if killed:
            writer.kill()
            writer.wait()
        assert len(list(tmp_path.iterdir())) == 1
        with atomic_path(tmp_path / "ours") as temporary:
            temporary.write_text("whole")
    expected = {"ours": "whole"} if killed else {"ours": "whole", "theirs": "half"}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == expected


def test_only_our_own_unfinished_files_are_removed(tmp_path):
    others = {".notes.partial", "movie.0123456789ab.partial"}
    for name in others:
        (tmp_path / name).write_text("half")
    with atomic_path(tmp_path / "out"):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {"out", *others}
