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

  # The tests run Windows programs under Wine. This job runs llama.cpp's real zip on real Windows.
  # The vendor is a Linux in WSL, whose loopback ports Windows can reach.
  windows:
    runs-on: windows-2025
    timeout-minutes: 45
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: Vampire/setup-wsl@v6
        with:
          distribution: Ubuntu-24.04
          additional-packages: python3-venv libgomp1
      - name: Release an engine, a client and a private model
        shell: wsl-bash {0}
        run: |
          python3 -m venv ~/env && ~/env/bin/pip install --quiet .
          release=$PWD/release key=$PWD/key.txt PATH=~/env/bin:$PATH
          cd
          veizik quickstart --backend cpu --model smollm2_135m
          veizik licensing init --state service
          setsid veizik licensing serve --state service --weights weights --port 8400 >service.log 2>&1 &
          veizik publish init --state vendor --licence-service http://127.0.0.1:8400 --licence-key service/authority.json
          for platform in linux-x86_64 windows-x86_64; do
            veizik publish pack --state vendor --version 1.0.0 --prebuilt --platform $platform
          done
          veizik publish client --state vendor --version 1.0.0 --platform windows-x86_64
          veizik publish model add acme .cache/veizik/weights/smollm2*.gguf --state vendor --version 1.0.0
          veizik publish release --state vendor --to "$release" --weights-to weights
          echo "only for this job" | veizik licensing issue --state service --owner CI --models acme --password-stdin --json >"$key"
      - name: Install with Windows PowerShell
        shell: powershell
        run: |
          .\release\install.ps1
          "$env:LOCALAPPDATA\Programs\veizik\bin" | Out-File -Append -Encoding ascii $env:GITHUB_PATH
      - name: Activate, answer, serve and uninstall
        shell: pwsh
        run: |
          $PSNativeCommandUseErrorActionPreference = $true
          $key = (Get-Content key.txt | ConvertFrom-Json).key
          "only for this job" | veizik install acme --key $key --password-stdin
          $long = Join-Path $env:RUNNER_TEMP ("é 中\" + "a long name\" * 25)
          $answer = veizik run acme "The capital of France is" --tokens 4 --temperature 0 --checkpoint-every 2 --out $long
          if ("$answer" -notmatch 'Paris') { throw $answer }
          veizik serve --detach
          Invoke-RestMethod http://127.0.0.1:8000/api/generate -Method Post -ContentType application/json -Body '{"model": "acme", "prompt": "Hi", "stream": false}'
          veizik doctor
          veizik stop
          veizik selftest acme --output selftest.json
          veizik uninstall --weights --activation
