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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # tests/promises runs the released commits.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      # Each stage in it is named by its recipe, compiler and CPU, so a stale one is never used.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/veizik/build-1
          key: engine-${{ hashFiles('veizik/vendor/packs/**/*.py', 'veizik/vendor/packs/recipes/*', 'veizik/vendor/client/*') }}
      # The tests of a system install act as other accounts, in namespaces, which takes root.
      - name: Let root run the tests
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          sudo git config --system --add safe.directory '*'
          mkdir -p ~/.cache/veizik/build-1
          sudo mkdir -p /root/.cache
          sudo mv ~/.cache/veizik /root/.cache/
          sudo chown -R root: /root/.cache/veizik
      - run: sudo --set-home env "PATH=$PATH" .ci/run
      - name: Hand the compiled engine back, to be cached
        run: |
          sudo mv /root/.cache/veizik ~/.cache/
          sudo chown -R "$USER": ~/.cache/veizik

  # The tests seal our own build. This job runs llama.cpp's real archives, as a newcomer would.
  prebuilt:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        backend: [cpu, vulkan]
        include:
          - runner: ubuntu-24.04
            backend: cuda # No runner has a GPU, so this one shows only that the pack starts.
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    env:
      BACKEND: ${{ matrix.backend }}
      # With no compiler, a failed download can't pass by compiling.
      CC: /nonexistent
      CXX: /nonexistent
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install veizik
        run: pip install .
      - name: Install Mesa's software GPU
        if: matrix.backend == 'vulkan'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq libvulkan1 mesa-vulkan-drivers
          echo GGML_VK_VISIBLE_DEVICES=0 >>"$GITHUB_ENV"
      - name: Download the archives
        shell: python
        run: |
          import os
          from veizik.site import Site
          from veizik.vendor.packs import upstream
          from veizik_base.platform.machine import platform_name
          from veizik_base.report import SILENT

          for asset in upstream.require_build(platform_name(), os.environ["BACKEND"]).assets:
              print(upstream.fetch(asset, Site.locate().cache, SILENT))
      - name: Check that llama.cpp's workflow built them
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          for archive in ~/.cache/veizik/build-1/downloads/*.tar.gz; do
            gh attestation verify "$archive" --repo ggml-org/llama.cpp
          done
      - name: Get a first answer
        run: |
          veizik quickstart --backend "$BACKEND" --model smollm2_135m
          grep Paris ~/veizik-out/quickstart/gen.txt
      - name: Test each device
        run: veizik selftest smollm2_135m --output selftest.json
      - uses: actions/upload-artifact@v4
        with:
          name: selftest-${{ matrix.runner }}-${{ matrix.backend }}
          path: selftest.json
