# Signs the metadata again before its 30 days run out. It has the two online keys and no others.
name: Refresh

on:
  schedule:
    - cron: "17 4 * * 1"
  # Another release takes the place of the latest, where clients look for the metadata. Those that
  # this workflow makes start no run, because it makes them with the job's own token.
  release:
    types: [released]
  workflow_dispatch:

permissions: {}
concurrency: publish

defaults:
  run:
    shell: bash

env:
  SOURCE: github:${{ github.repository }}
  VEIZIK_GITHUB_URL: ${{ github.server_url }}
  VEIZIK_GITHUB_API_URL: ${{ github.api_url }}

jobs:
  refresh:
    # A repository that publishes nothing has nothing to refresh.
    if: vars.VEIZIK_ROOT_SHA256 != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 15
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

      - name: Refresh
        env:
          GITHUB_TOKEN: ${{ github.token }}
          STATE: ${{ secrets.VEIZIK_STATE }}
        run: |
          : "${STATE:?Set the secret VEIZIK_STATE}"
          state=$(mktemp -d)
          trap 'rm -rf "$state"' EXIT
          base64 --decode <<<"$STATE" | tar -xz -C "$state"
          .venv/bin/veizik publish refresh --state "$state" --to "$SOURCE"
          .venv/bin/veizik publish status --state "$state" --check
