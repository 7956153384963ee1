name: CPU gate

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]

permissions:
  contents: read

concurrency:
  group: gate-cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - name: Judge the change against its base
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
          LENIENCY: ${{ contains(github.event.pull_request.labels.*.name, 'changes-tokens') && '--allow-changed-tokens' || '' }}
        run: >-
          cargo run --release --locked --bin strata-bench --
          gate manifests/gate-cpu.toml --base "$BASE" --out out/gate ${LENIENCY:+"$LENIENCY"}
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('out/gate/summary.md') != '' }}
        run: cat out/gate/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate-cpu
          path: out/gate
      # For gate-comment.yml.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: summary
          path: out/gate/summary.md
