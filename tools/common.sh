# shellcheck shell=bash
# What the scripts in this folder share. Sourcing it changes to the project's root.

set -euo pipefail

GRADPLAN_BUILD_DIR=$(realpath -m -- "${GRADPLAN_BUILD_DIR:-$(dirname -- "${BASH_SOURCE[0]}")/../build}")
export GRADPLAN_BUILD_DIR
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

failed_steps=()
# CMake links this to the programs of the LLVM that it found.
llvm=$GRADPLAN_BUILD_DIR/llvm

use_conda() { export PATH=$PWD/.conda/bin:$PATH CMAKE_PREFIX_PATH=$PWD/.conda CC=gcc CXX=g++; }
is_built_with_conda() { [[ $llvm -ef .conda/bin ]]; }
if is_built_with_conda; then use_conda; fi

note() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
  note "error: $*"
  exit 1
}

# site_packages PYTHON: where that Python installs packages.
site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

# use_checkout_in PYTHON: the package is used where it lies. `pip install --editable` would override PYTHONPATH.
use_checkout_in() {
  {
    echo "$PWD/frontend/python"
    # PyTorch would load the system's C++ library first, which may be too old for conda's compiler.
    if is_built_with_conda; then printf 'import ctypes; ctypes.CDLL("%s")\n' "$PWD/.conda/lib/libstdc++.so.6"; fi
  } >"$(site_packages "$1")/gradplan.pth"
}

# usage STATUS: prints the comment at the top of the running script, and exits.
usage() {
  sed -n '2,/^$/s/^# \?//p' "tools/${0##*/}" >&$(($1 == 0 ? 1 : 2))
  exit "$1"
}

# step NAME COMMAND...: runs a check. A failure waits for `finish`, so that one run shows them all.
step() {
  local name=$1 start=$SECONDS
  shift
  printf '== %s\n' "$name"
  if "$@"; then
    printf '== %s passed in %d s\n' "$name" $((SECONDS - start))
  else
    printf '== %s FAILED\n' "$name"
    failed_steps+=("$name")
  fi
}

finish() { ((${#failed_steps[@]} == 0)) || die "these failed: ${failed_steps[*]}"; }

# build_sanitized FOLDER FLAGS TARGET...: builds with clang, so that a sanitizer's first report is fatal.
build_sanitized() {
  local flags="$2 -fno-sanitize-recover=all -gline-tables-only -D_GLIBCXX_ASSERTIONS -Wno-deprecated-declarations"
  cmake -S . -B "$1" -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Sanitized -DCMAKE_C_COMPILER="$llvm/clang" \
    -DCMAKE_CXX_COMPILER="$llvm/clang++" -DCMAKE_CXX_FLAGS="$flags" \
    -DGRADPLAN_SIMULATOR_DIR="$GRADPLAN_BUILD_DIR/simulator" >/dev/null &&
    cmake --build "$1" --target "${@:3}"
}
