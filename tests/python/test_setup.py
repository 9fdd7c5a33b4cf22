"""What the set-up reads and makes, as far as that needs no download."""

import re
import shutil
import subprocess

from programs import ROOT, gradplan, gradplan_run


def packages_of(*arguments):
    script = 'source tools/common.sh; source tools/packages.sh; packages_of "$@"'
    return subprocess.check_output(["bash", "-c", script, "-", *arguments], cwd=ROOT, text=True).split()


def test_each_dependency_says_what_apt_calls_it():
    text = (ROOT / "environment.yml").read_text().partition("dependencies:")[2]
    assert all("# apt:" in line for line in text.splitlines() if line.startswith("  - "))
    groups = re.findall(r"# group: (\w+)", text)
    assert packages_of("conda", *groups) == re.findall(r"^  - (\S+)", text, re.MULTILINE)
    assert packages_of("apt", *groups) == " ".join(re.findall(r"# apt:(.*)", text)).split()
    assert set(packages_of("apt", "programs")) & {"g++", "chromium"} == {"g++"}


def test_with_no_conda_it_says_what_to_install(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    shutil.copy(ROOT / "environment.yml", tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("bash", "realpath", "dirname", "nproc", "uname", "awk", "grep"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(tmp_path / "bin"), "GRADPLAN_PACKAGES": "conda"}
    done = subprocess.run([tmp_path / "tools/quickstart"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch("setup: error: install micromamba, mamba or conda.*\n", done.stderr)


def test_the_package_and_the_docs_name_the_versions_that_are_tested():
    project = (ROOT / "pyproject.toml").read_text()
    oldest, newest = re.findall(r'est = \{ python = "(.*)", torch = "(.*)" \}', project)
    assert f'requires-python = ">={oldest[0]}"' in project
    assert f'"torch>={oldest[1]}"' in project
    page = (ROOT / "docs/install.md").read_text()
    assert f"| Python | {oldest[0]} to {newest[0]} |" in page
    assert f"| PyTorch | {oldest[1]} to {newest[1]} |" in page


def test_the_quickstarts_model_learns_the_drawn_digits(tmp_path):
    def files(part):
        yield f"--input=image={tmp_path}/{part}-images-idx3-ubyte.gz"
        yield f"--input=label={tmp_path}/{part}-labels-idx1-ubyte.gz"

    subprocess.run([ROOT / "tools/draw-digits", tmp_path], check=True)
    plan, weights = tmp_path / "cnn.gplan", tmp_path / "weights.safetensors"
    gradplan("compile", ROOT / "examples/fashion_mnist.json", "--size=width=8", "-o", plan)
    gradplan_run(plan, *files("train"), "--epochs", 3, "--save-state", weights)
    printed = gradplan_run(plan, "--entry", "eval", *files("t10k"), "--state", weights).stdout
    assert float(re.search(r"accuracy: (\S+)", printed)[1]) > 0.9
