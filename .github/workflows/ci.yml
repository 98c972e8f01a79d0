name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - name: Install libX11, which the gmic wheel links to
        run: sudo apt-get update && sudo apt-get install --yes libx11-6
      - name: Install torch for the CPU
        # The release that the stored fingerprints were made with: another may draw other initial weights.
        run: |
          python -m venv .venv
          release=$(jq --raw-output '.torch' tests/stored/fingerprints.json)
          .venv/bin/pip install "torch==$release" torchvision --index-url https://download.pytorch.org/whl/cpu
      - name: Lint, test and check
        run: .ci/run
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: check
          path: runs/check.xml
          if-no-files-found: ignore
