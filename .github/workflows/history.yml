name: History

# Measures each push to main, keeps its report on the branch bench-history, and makes the page from all of them.
on:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  measure:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: cargo build --release --locked --bin strata-bench
      - run: target/release/strata-bench run manifests/gate-cpu.toml --profile --out "out/runs/$GITHUB_SHA-$GITHUB_RUN_ATTEMPT"
      - uses: actions/upload-artifact@v4
        with:
          name: run
          path: out/runs/*/report.json
          overwrite: true
      - name: Make the page
        run: |
          if git rev-parse --quiet --verify origin/bench-history; then
            git archive origin/bench-history | tar -x -C out/runs
          fi
          target/release/strata-bench history out/runs --out out/history
      - uses: actions/upload-artifact@v4
        with:
          name: history
          path: out/history
          overwrite: true

  # The token that can write stays away from the build.
  keep:
    needs: measure
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: run
          path: ${{ runner.temp }}/run
      - name: Add the report to bench-history
        run: |
          git config user.name 'github-actions[bot]'
          git config user.email '41898282+github-actions[bot]@users.noreply.github.com'
          git switch --orphan bench-history
          # Another push's run may get there first.
          for _ in 1 2 3; do
            if git fetch origin bench-history; then
              git reset --hard FETCH_HEAD
            fi
            cp -r "$RUNNER_TEMP/run/." .
            git add --all
            git commit --allow-empty --message "Measure $GITHUB_SHA"
            git push origin bench-history && exit
          done
          exit 1
