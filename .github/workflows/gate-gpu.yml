name: GPU gate

# The runner is somebody's own machine, so nothing starts this but a maintainer. A later push does not run again
# until the label is taken off and put back.
on:
  pull_request:
    types: [labeled]
  workflow_dispatch:
    inputs:
      base:
        description: The revision to compare with
        default: origin/main

permissions:
  contents: read

jobs:
  gate:
    if: github.event_name == 'workflow_dispatch' || github.event.label.name == 'gpu-gate'
    runs-on: [self-hosted, linux, nvidia]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Judge the change against its base
        env:
          BASE: ${{ github.event.pull_request.base.sha || inputs.base }}
          LENIENCY: ${{ contains(github.event.pull_request.labels.*.name, 'changes-tokens') && '--allow-changed-tokens' || '' }}
        run: >-
          cargo run --release --locked --bin strata-bench --
          gate manifests/gate-gpu.toml --base "$BASE" --out out/gate ${LENIENCY:+"$LENIENCY"}
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('out/gate/summary.md') != '' }}
        run: cat out/gate/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate-gpu
          path: out/gate
      # For gate-comment.yml.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: summary
          path: out/gate/summary.md
