from repositories import git, linear, snapshot

from speedtrap.envs.checkouts import Repository


def test_a_commit_on_no_branch_of_a_shallow_clone_is_checked_out(tmp_path):
    """As CI has the base of a pull request."""
    commits, clone = linear(tmp_path / "origin", ["first", "second", "third"]), tmp_path / "clone"
    git(tmp_path, "clone", "--quiet", "--depth=1", (tmp_path / "origin").as_uri(), clone)
    git(clone, "fetch", "--quiet", "--depth=1", "origin", commits[0])
    before = snapshot(clone)
    Repository.find(clone).check_out(commits[0], tmp_path / "copy")
    assert (tmp_path / "copy/run").read_text() == "first\n"
    assert snapshot(clone) == before
