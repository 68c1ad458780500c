name: Weekly

on:
  schedule:
    - cron: "0 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        shell: bash
        run: |
          sessions=$(.ci/run --session tests drift --list --json | jq --compact-output 'map(.session)')
          echo "sessions=$sessions" >> "$GITHUB_OUTPUT"

  check:
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix: # a runner's disk does not hold every stack
        session: ${{ fromJSON(needs.list.outputs.sessions) }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests run the released commit
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run --session "${{ matrix.session }}"
