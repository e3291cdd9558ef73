# Builds what a release offers: a wheel with llama.cpp and the kernels for each platform, and the
# source archive for any other. It publishes nothing.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, macos-15-intel, windows-latest]
        include:
          # Its glibc, 2.28, is the oldest that the wheel then runs on.
          - { os: ubuntu-latest, container: "almalinux:8" }
          - { os: ubuntu-24.04-arm, container: "almalinux:8" }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    env:
      PYTHON: ${{ matrix.container && 'python3.12' || 'python' }}
    defaults:
      run:
        shell: bash
    steps:
      - if: matrix.container
        run: |
          dnf install --assumeyes bzip2 gcc-toolset-14 git python3.12
          echo /opt/rh/gcc-toolset-14/root/usr/bin >>"$GITHUB_PATH"
      - if: "!matrix.container"
        uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        name: Allow the long paths in llama.cpp's source
        shell: cmd
        run: reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem /v LongPathsEnabled /t REG_DWORD /d 1 /f
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/release-wheel
      - name: Install it with nothing to compile, and run it
        run: |
          "$PYTHON" -m venv "$RUNNER_TEMP/env"
          temp="$(cd "$RUNNER_TEMP" && pwd)"
          export PATH="$temp/env/bin:$temp/env/Scripts:$PATH"
          pip install --only-binary :all: --find-links dist llamaloom
          llamaloom doctor | grep "Kernels.*llamaloom's"
          llamaloom run -m HuggingFaceTB/SmolLM2-135M-Instruct --gpu-layers 0 "What is the capital of France?" | grep Paris
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*

  source:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: dist/*
