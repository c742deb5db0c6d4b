name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    name: Tests and short benchmark
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Build, test and benchmark
        run: bash .ci/run
      - name: Put the report in the job summary
        if: ${{ !cancelled() && hashFiles('build/report/summary.md') != '' }}
        run: cat build/report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Upload the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: benchmark-report-cpu
          path: build/*report/

  gpu:
    name: GPU tests and benchmark
    # Off until the repository variable GPU_RUNNER_LABEL names the label of a self-hosted runner with a GPU.
    # Never for pull requests, whose code is not to be trusted with a self-hosted machine.
    if: ${{ vars.GPU_RUNNER_LABEL != '' && github.event_name != 'pull_request' }}
    runs-on: [self-hosted, "${{ vars.GPU_RUNNER_LABEL }}"]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Remove the committed results, so that only this run's are published
        run: rm -rf results
      - name: Build, test and benchmark
        run: make gpu-check
      - name: Put the report in the job summary
        if: ${{ !cancelled() && hashFiles('results/*/summary.md') != '' }}
        run: cat results/*/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Upload the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: benchmark-report-gpu
          path: |
            results/
            build/*report/
