name: CI

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # the gate unpacks the base commit
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pip install -e ".[dev,cluster,torch,jax,ctranslate2,transformers]"
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --no-install-recommends qemu-user
      - run: nox -s lint typecheck tests

      - name: Quick suite, with Metal on a Mac
        if: ${{ !cancelled() }}
        run: minigpt-bench run --label "GitHub $RUNNER_OS" --out runs/quick

      - name: Gate
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: >
          minigpt-bench compare --against "$BASE" --out runs/gate
          --workload forward,decode,train --layers 1 --kernels fused,tuned --device cpu

      - name: Summary
        if: ${{ !cancelled() && hashFiles('runs/gate/comparison.md') != '' }}
        run: cat runs/gate/comparison.md >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.os }}
          path: runs/
