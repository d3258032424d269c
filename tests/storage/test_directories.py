import io
import os
import tarfile

import pytest

from wakeline.core.errors import InvalidInputError
from wakeline.storage.directories import pack_trees, unpack_trees


def test_round_trip_keeps_links_and_modes(tmp_path):
    (directory := tmp_path / "from/one").mkdir(parents=True)
    (directory / "run").write_text("echo")
    (directory / "run").chmod(0o4755)
    (directory / "same").hardlink_to(directory / "run")
    (directory / "python").symlink_to("/usr/bin/python3")
    os.mkfifo(directory / "pipe")

    packed = io.BytesIO()
    assert pack_trees(directory.parent, [directory], packed) == []
    unpack_trees(io.BytesIO(packed.getvalue()), tmp_path / "to")

    restored = tmp_path / "to/one"
    assert sorted(path.name for path in restored.iterdir()) == ["python", "run", "same"]
    assert ((restored / "same").read_text(), (restored / "run").stat().st_mode & 0o7777) == ("echo", 0o755)
    assert (restored / "same").samefile(restored / "run")
    assert str((restored / "python").readlink()) == "/usr/bin/python3"


@pytest.mark.parametrize(
    "entries",
    [
        [("../outside", tarfile.REGTYPE, "")],
        [("{}/outside", tarfile.REGTYPE, "")],
        [("..", tarfile.DIRTYPE, ""), ("../outside", tarfile.REGTYPE, "")],
        [("up", tarfile.SYMTYPE, ".."), ("up/outside", tarfile.REGTYPE, "")],
        [("twice", tarfile.SYMTYPE, "../outside"), ("./twice", tarfile.REGTYPE, "")],
        [("hard", tarfile.LNKTYPE, "../outside")],
    ],
)
def test_unpack_rejects_members_outside_root(tmp_path, entries):
    (outside := tmp_path / "outside").write_text("mine")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for name, member_type, target in entries:
            member = tarfile.TarInfo(name.format(tmp_path))
            member.type, member.linkname = member_type, target
            tar.addfile(member)

    with pytest.raises(InvalidInputError, match="unsafe member"):
        unpack_trees(io.BytesIO(packed.getvalue()), tmp_path / "to")
    assert (outside.read_text(), outside.stat().st_nlink) == ("mine", 1)
