#!/usr/bin/env bash
# Submits a manifest's shards as a Slurm array, and a job that merges them into DIR/report when all have ended.
# Usage: slurm.sh SHARDS DIR MANIFEST [arguments of `strata-bench run`...]
# Every node needs DIR and strata-bench. Options for sbatch come from its own variables, such as SBATCH_GPUS=1.
# To finish shards that were cut short, run the same command again.
set -euo pipefail

if (($# < 3)) || [[ ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 SHARDS DIR MANIFEST [ARGUMENTS...]" >&2
    exit 2
fi
shards=$1 out=$2
shift 2
bench=$(command -v "${STRATA_BENCH:-strata-bench}") || { echo "strata-bench is not on PATH; set STRATA_BENCH" >&2; exit 2; }
# This refuses a bad manifest now, and fetches the models once.
"$bench" run "$@" --dry-run
mkdir -p "$out"

# Timings need the node to themselves.
array=$(sbatch --parsable --job-name strata-shard --array "1-$shards" --exclusive --output "${out//%/%%}/shard-%a.log" \
    /dev/stdin "$bench" "$out" "$shards" "$@" <<'END'
#!/bin/sh
bench=$1 out=$2 shards=$3
shift 3
exec "$bench" run "$@" --shard "$SLURM_ARRAY_TASK_ID/$shards" --out "$out/shard-$SLURM_ARRAY_TASK_ID" --resume
END
)
# A shard with a failed oracle still belongs in the report.
sbatch --job-name strata-merge --dependency "afterany:${array%%;*}" --output "${out//%/%%}/merge.log" \
    /dev/stdin "$bench" "$out" <<'END'
#!/bin/sh
exec "$1" merge "$2"/shard-*/ --out "$2/report" --force
END
