import gradplan
from programs import cmake_setting


def test_package_and_programs_have_one_version():
    assert gradplan.__version__ == cmake_setting("CMAKE_PROJECT_VERSION")
