# Builds the wheels and the source distribution of a tag, tries each wheel, and keeps them as artifacts.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, features: "" }
          - { os: ubuntu-24.04-arm, features: "" }
          - { os: windows-2025, features: "" }
          # There is no CUDA for macOS.
          - { os: macos-15, features: --no-default-features }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: PyO3/maturin-action@v1
        with:
          args: --profile release --locked --out dist ${{ matrix.features }}
          manylinux: "2_28"
          rust-toolchain: stable
      - name: Try the wheel
        shell: bash
        run: |
          python -m pip install dist/*.whl torch pytest
          python -m pytest -q python/tests/test_{native,numpy,numpy_modulation}.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist
