name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1"
      # A repository variable, as for the image: PyTorch's index of CPU builds.
      TORCH_INDEX: ${{ vars.TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Offer pip the CPU build of torch
        if: env.TORCH_INDEX != ''
        run: |
          pip download --no-deps --index-url "$TORCH_INDEX" --dest "$RUNNER_TEMP/wheels" \
            "$(grep '^torch==' constraints.txt)+cpu"
          echo "PIP_FIND_LINKS=$RUNNER_TEMP/wheels" >> "$GITHUB_ENV"
      - name: Or make room for the CUDA build
        if: env.TORCH_INDEX == ''
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          cat constraints-gpu.txt >> constraints.txt
      - run: .ci/run
