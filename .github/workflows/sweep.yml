name: Sweep

# Runs a manifest in shards, one for each job of a matrix, and merges them into one report.
on:
  workflow_dispatch:
    inputs:
      manifest:
        description: A stock manifest's name, or a file in the repository
        default: reference-families

permissions:
  contents: read

env:
  MANIFEST: ${{ inputs.manifest }}

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: cargo build --release --locked --bin strata-bench
      - uses: actions/upload-artifact@v4
        with:
          name: program
          path: target/release/strata-bench

  shard:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    env:
      SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: program
      - run: chmod +x strata-bench && ./strata-bench run --shard "$SHARD" --out out/shard -- "$MANIFEST"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: out/shard

  # A shard with a failed oracle still belongs in the report.
  merge:
    needs: [build, shard]
    if: ${{ !cancelled() && needs.build.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/download-artifact@v4
      - run: chmod +x program/strata-bench && program/strata-bench merge shard-* --out report
      - if: ${{ !cancelled() && hashFiles('report/report.md') != '' }}
        run: cat report/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report
