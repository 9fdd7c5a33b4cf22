# What gradplan is built and tested with: each line has a package of conda-forge, and Debian 12's for the same job.
# tools/setup installs either kind, and only the groups that it needs. Python's packages are in tools/requirements.txt.
name: gradplan
channels:
  - conda-forge
dependencies:
  # group: programs
  - gxx=14                  # apt: g++
  - binutils                # apt:
  - sysroot_linux-64=2.28   # apt:
  - cmake>=3.25             # apt: cmake
  - ninja                   # apt: ninja-build
  - ccache                  # apt: ccache
  - llvmdev=22.1.0          # apt: llvm-22-dev
  - zstd-static             # apt: libzstd-dev
  - zlib                    # apt: zlib1g-dev
  - fmt=9.1                 # apt: libfmt-dev
  - nlohmann_json=3.11      # apt: nlohmann-json3-dev
  - cli11=2.3               # apt: libcli11-dev
  - xxhash                  # apt: libxxhash-dev
  - flatbuffers=2.0         # apt: libflatbuffers-dev flatbuffers-compiler
                            # apt: dataset-fashion-mnist

  # group: python
  - python=3.11             # apt: python3-venv python3-dev ca-certificates
  - pip                     # apt:

  # group: cuda
  # On Debian the toolkit is NVIDIA's own, if there is one.
  - cuda-version=13.0       # apt:
  - cuda-nvcc-impl          # apt:
  - cuda-cudart-dev         # apt:
  - libcublas-dev           # apt:
  - libcudnn-dev            # apt:

  # group: wheel
  - auditwheel              # apt:
  - patchelf                # apt:

  # group: tests
  - gtest=1.12              # apt: libgtest-dev
  - gmock=1.12              # apt: libgmock-dev
  - lit=22.1                # apt: llvm-22-tools
  - clangxx=22.1            # apt: clang-22
  - compiler-rt=22.1        # apt: libclang-rt-22-dev
  - clang-tools=22.1        # apt: clang-format-22 clang-tidy-22 clang-tools-22
  - shellcheck              # apt: shellcheck
  - actionlint              # apt:
  - openmpi=4               # apt: openmpi-bin
  - nccl                    # apt:
  - make                    # apt: make
  - pkg-config              # apt: pkgconf
  - git                     # apt: git
                            # apt: chromium iproute2
