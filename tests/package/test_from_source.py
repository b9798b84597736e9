"""pip builds the package, with Debian's libraries."""

from helpers import REPOSITORY
from user import INSTALL, Environment


def test_it_installs_from_git_before_torch_is_there(folder):
    user = Environment(folder, f"git+{REPOSITORY.as_uri()}")
    user.run("pip", "install", "--no-compile", "torch")
    user.save_on_2_ranks_and_load_on_3()


def test_it_installs_without_build_isolation(folder):
    user = Environment(folder, "torch", "scikit-build-core")
    user.run(*INSTALL, "--no-build-isolation", REPOSITORY)
    user.save_on_2_ranks_and_load_on_3()


def test_a_build_that_lacks_a_library_says_what_to_install(folder):
    hidden = "--config-settings=cmake.define.CMAKE_DISABLE_FIND_PACKAGE_absl=ON"
    printed = Environment(folder).run(*INSTALL, hidden, REPOSITORY, fails=True)
    assert "apt install libabsl-dev" in printed
