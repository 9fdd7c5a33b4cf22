"""A plan names its sources without their folders, and errors in Python name them whole."""

import re
import runpy

import pytest
import torch

import gradplan
import programs

TABLE, GOOD, BAD = torch.ones(3), torch.tensor([1]), torch.tensor([7])


def function_in(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"def f(table, index):\n    return {body}\n")
    return runpy.run_path(str(path))["f"]


def test_a_saved_plan_names_a_file_by_its_place_in_its_package(tmp_path):
    path = tmp_path / "secret" / "package" / "model.py"
    lookup = function_in(path, "table[index]")
    path.with_name("__init__.py").touch()
    gradplan.compile_function(lookup, (TABLE, GOOD)).save(tmp_path / "a.gplan")
    programs.gradplan("inspect", tmp_path / "a.gplan", "--html", tmp_path / "a.html")
    for name in ("a.gplan", "a.html"):
        contents = (tmp_path / name).read_bytes()
        assert b"package/model.py" in contents
        assert b"secret" not in contents and str(programs.ROOT).encode() not in contents


def test_errors_name_the_whole_path_of_each_file_of_one_name(tmp_path):
    paths = [tmp_path / folder / "model.py" for folder in ("one", "another")]
    first, second = (function_in(path, "table[index]") for path in paths)
    for _ in range(2):  # the second plan comes from the cache
        step = gradplan.compile_function(lambda t, i, j: first(t, i) + second(t, j), (TABLE, GOOD, GOOD))
        for path, indices in zip(paths, [(BAD, GOOD), (GOOD, BAD)], strict=True):
            with pytest.raises(gradplan.DataError, match=f"^{re.escape(str(path))}:2: "):
                step(TABLE, *indices)
