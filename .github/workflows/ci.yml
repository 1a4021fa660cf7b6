name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps: &steps
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v2 # for the AMD compiler
        with:
          init-shell: none
      - run: .ci/run

  gpu:
    # GPU_RUNNERS is a JSON list of runner labels. A fork's code does not run on these machines.
    if: vars.GPU_RUNNERS && !github.event.pull_request.head.repo.fork
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.GPU_RUNNERS) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      FP8DISPATCH_REQUIRE_GPU: "1" # without a working GPU, its tests fail and do not skip
    steps: *steps
