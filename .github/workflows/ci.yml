name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      # It brings the CUDA toolkit, which .ci/run demands.
      GRADPLAN_PACKAGES: conda
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA and PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the data set, which conda-forge lacks
        run: sudo apt-get update && sudo apt-get install --yes dataset-fashion-mnist
      - run: .ci/run

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: tools/wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
