# Builds, signs and releases the packs and clients, then a wheel that installs from this repository by default.
# docs/vendor/github-actions.md lists the secrets and variables to set.
name: Release

on:
  workflow_dispatch:
    inputs:
      version:
        description: The version of the packs and clients, as X.Y.Z
        required: true
      cuda:
        description: Also build the CUDA pack, for all six targets
        type: boolean
        default: true

permissions: {}
concurrency: publish

defaults:
  run:
    shell: bash

env:
  VERSION: ${{ inputs.version }}
  SOURCE: github:${{ github.repository }}
  VEIZIK_GITHUB_URL: ${{ github.server_url }}
  VEIZIK_GITHUB_API_URL: ${{ github.api_url }}

jobs:
  packs:
    runs-on: ${{ vars.VEIZIK_RUNNER || 'ubuntu-24.04' }}
    # An old system, because a pack needs a C library as new as the one that it was built with.
    container: nvidia/cuda:13.0.1-devel-ubuntu22.04
    environment: release
    timeout-minutes: 360
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The runner's cached Python needs a newer C library than the container has. With an empty
      # cache, the action downloads the one that is built for the container's system.
      - uses: actions/setup-python@v6
        env:
          AGENT_TOOLSDIRECTORY: /opt/container-tools
        with:
          python-version: "3.11"
      - run: scripts/setup

      - name: Unpack the publisher's state and keys
        env:
          STATE: ${{ secrets.VEIZIK_STATE }}
          KEYS: ${{ secrets.VEIZIK_RELEASE_KEYS }}
        run: |
          : "${STATE:?Set the secret VEIZIK_STATE}" "${KEYS:?Set the secret VEIZIK_RELEASE_KEYS}"
          umask 077
          mkdir -p "$RUNNER_TEMP/state/keys/offline"
          base64 --decode <<<"$STATE" | tar -xz -C "$RUNNER_TEMP/state"
          base64 --decode <<<"$KEYS" | tar -xz -C "$RUNNER_TEMP/state/keys/offline"

      - name: Build and sign the CPU pack
        env:
          VEIZIK_KEY_PASSPHRASE: ${{ secrets.VEIZIK_KEY_PASSPHRASE }}
        run: .venv/bin/veizik publish pack --state "$RUNNER_TEMP/state" --version "$VERSION" --portable

      - name: Build and sign the CUDA pack
        if: inputs.cuda
        env:
          VEIZIK_KEY_PASSPHRASE: ${{ secrets.VEIZIK_KEY_PASSPHRASE }}
        run: .venv/bin/veizik publish pack --state "$RUNNER_TEMP/state" --version "$VERSION" --backend cuda

      - name: Make and sign the clients
        env:
          VEIZIK_KEY_PASSPHRASE: ${{ secrets.VEIZIK_KEY_PASSPHRASE }}
        run: |
          for platform in linux-x86_64 linux-aarch64; do
            .venv/bin/veizik publish client --state "$RUNNER_TEMP/state" --version "$VERSION" \
              --platform "$platform" --source "$SOURCE"
          done

      - name: Release the packs
        env:
          GITHUB_TOKEN: ${{ github.token }}
          VEIZIK_KEY_PASSPHRASE: ${{ secrets.VEIZIK_KEY_PASSPHRASE }}
        run: .venv/bin/veizik publish release --state "$RUNNER_TEMP/state" --to "$SOURCE"

      - name: Remove the keys
        if: always()
        run: rm -rf "$RUNNER_TEMP/state"

  wheel:
    needs: packs
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/setup

      - name: Build the wheel with its default source
        env:
          ROOT_SHA256: ${{ vars.VEIZIK_ROOT_SHA256 }}
        run: |
          : "${ROOT_SHA256:?Set the variable VEIZIK_ROOT_SHA256}"
          printf '{"format": 1, "source": "%s", "root_sha256": "%s"}\n' \
            "$SOURCE" "$ROOT_SHA256" >veizik/default_source.json
          .venv/bin/python -m hatchling build --target wheel

      - name: Install as a customer would
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: |
          python -m venv "$RUNNER_TEMP/customer"
          "$RUNNER_TEMP/customer/bin/pip" install --quiet dist/*.whl
          "$RUNNER_TEMP/customer/bin/veizik" install --version "$VERSION"
          "$RUNNER_TEMP/customer/bin/veizik" verify

      # Not the latest release, which must stay the one that holds the signed metadata.
      - name: Release the wheel
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          gh release create "wheel-$VERSION" dist/*.whl --latest=false --target "$GITHUB_SHA" \
            --title "The veizik command for $VERSION" \
            --notes "Install this wheel with pip or pipx, then run: veizik install"
