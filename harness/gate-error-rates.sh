#!/usr/bin/env bash
# Measures the gate itself, and prints a CSV row for each run: BASE against itself, and SLOWER against BASE, in turn.
# Usage: gate-error-rates.sh BASE SLOWER [RUNS [gate arguments...]], where both are builds of strata-bench.
set -euo pipefail

base=$1 slower=$2 runs=${3:-20}
shift $(($# < 3 ? $# : 3))
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

echo "run,head,verdict,decode_change,samples,other_load_cores,seconds"
for run in $(seq "$runs"); do
    for head in identical slower; do
        [ $head = slower ] && program=$slower || program=$base
        start=$SECONDS
        "$base" gate gate-cpu --base "$base" --head "$program" --out "$out" --force "$@" >"$out/log" 2>&1 || [ $? = 1 ]
        verdict=$(sed -n '1s/.*Against the base: \([a-z ]*\)\..*/\1/p' "$out/summary.md")
        decode=$(awk -F ' [|] ' '$3 == "decode tok/s" { split($6, change, " "); print change[1] "," $8 }' "$out/summary.md")
        load=$(awk -F , 'NR == 1 { for (i = 1; i <= NF; i++) if ($i == "other_load_cores") at = i } END { print $at }' "$out/results.csv")
        echo "$run,$head,$verdict,$decode,$load,$((SECONDS - start))"
    done
done
