import os
import sys
from pathlib import Path

import lit.formats

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
from programs import BUILD_DIR, ROOT, cmake_setting, cuda_tool

if not (BUILD_DIR / "CMakeCache.txt").exists():
    lit_config.fatal(f"nothing is built in {BUILD_DIR}: run tools/setup")

config.name = "gradplan"
config.test_format = lit.formats.ShTest()
config.suffixes = [".gpir", ".json", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(ROOT / "tests" / "lit")
config.test_exec_root = str(BUILD_DIR / "tests" / "lit")
config.substitutions.append(("%{root}", str(ROOT)))

llvm = Path(cmake_setting("LLVM_DIR")).resolve().parents[2]
folders = [BUILD_DIR / "bin", BUILD_DIR / "tests" / "bin", ROOT / "tests" / "lit" / "Inputs"]
folders += [llvm / "libexec" / "llvm", llvm / "bin"]  # FileCheck, not and split-file: conda's, or Debian's.
if ptxas := cuda_tool("ptxas"):
    config.available_features.update({"cuda", "ptxas"})
    folders.append(ptxas.parent)
elif os.environ.get("CI"):
    lit_config.fatal("the build found no CUDA toolkit")
config.environment["PATH"] = os.pathsep.join([*map(str, folders), config.environment["PATH"]])
config.environment["GRADPLAN_BUILD_DIR"] = str(BUILD_DIR)
config.environment["GRADPLAN_CACHE_DIR"] = str(BUILD_DIR / "tests" / "lit" / "cache")
