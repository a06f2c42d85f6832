name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    # The targets install Debian's packages as root. The test cluster makes namespaces, which needs
    # --privileged, and --init reaps the processes that outlive a killed rank.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size=2g
    strategy:
      fail-fast: false
      matrix:
        # .ci/run lists the same targets.
        target:
          - lint
          - test
          - test-slow
          - test-browser
          - test-cluster
          - test-numa
          - test-platforms
          - test-oldest
          - test-package
    env:
      # The runners have no GPU, so pip should take torch's much smaller CPU build.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - if: matrix.target == 'test-oldest'
        uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.target }}
