name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: lint test test-install }
          - { python: "3.10", targets: test-oldest }
          - { python: "3.12", targets: test-torch TORCH=2.8 }
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones the checkout
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Install nsys and ncu
        run: |
          "$CONDA/bin/conda" create -q -y -p "$RUNNER_TEMP/nsight" --override-channels -c conda-forge --no-deps nsight-compute
          for folder in "$RUNNER_TEMP"/nsight/nsight-compute-*/; do
            printf '%s\n' "$folder" "${folder}host/target-linux-x64" >> "$GITHUB_PATH"
          done
      - name: Check that the simulated GPU fits, so that its tests cannot skip unnoticed
        if: contains(matrix.targets, 'test-install')
        run: make simgpu
      # The runner has Chromium, and g++ for the simulated GPU.
      # Tests that need the reference traces skip, as those are not in the repository.
      - run: make ${{ matrix.targets }}
