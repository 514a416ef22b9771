#!/usr/bin/env bash
# ./run fuzz [SECONDS [TARGET...]]: fuzzes each target for that long (300), under ASan and UBSan.
# What it learns stays in .cache/fuzz, so the next run goes on from there.
set -euo pipefail

fuzzer=$APIARY_BIN/apiary_fuzz
seconds=${1:-300}
[[ $seconds =~ ^[1-9][0-9]*$ ]] || { echo "Usage: ./run fuzz [SECONDS [TARGET...]]; the targets: $("$fuzzer" | xargs)" >&2; exit 2; }
targets=("${@:2}")
((${#targets[@]})) || mapfile -t targets < <("$fuzzer")
for target in "${targets[@]}"; do
    grep --quiet --line-regexp --fixed-strings -e "$target" < <("$fuzzer") ||
        { echo "There is no target \"$target\". There are: $("$fuzzer" | xargs)" >&2; exit 2; }
done

TIMEFORMAT='%U %S'
for target in "${targets[@]}"; do
    folder=$(dirname "$(readlink -f "$0")")/../../.cache/fuzz/$target
    mkdir -p "$folder"/{seeds,corpus}
    folder=$(readlink -f "$folder")
    export APIARY_FUZZ_TARGET=$target
    APIARY_FUZZ_SEEDS=$folder/seeds "$fuzzer"
    # No input of 8 KiB needs an allocation of 32 MB. One that large means that a parser trusted a length field.
    if ! { time "$fuzzer" -max_total_time="$seconds" -max_len=8192 -timeout=30 -malloc_limit_mb=32 -print_final_stats=1 \
        -artifact_prefix="$folder/" "$folder/corpus" "$folder/seeds" >"$folder/log" 2>&1; } 2>"$folder/time"; then
        grep --invert-match --extended-regexp '^(#[0-9]+\s+(NEW|REDUCE|pulse)|INFO|\s+NEW_FUNC)' "$folder/log" | head -n 80 >&2
        echo "$target has failed. To replay: APIARY_FUZZ_TARGET=$target $fuzzer $(sed -n 's/.*Test unit written to //p' "$folder/log")" >&2
        exit 1
    fi
    awk -v target="$target" 'FILENAME ~ /time$/ { cpu = $1 + $2 } $2 == "DONE" { inputs = substr($1, 2); edges = $4 }
        END { printf "%-12s clean after %9d inputs and %3.0f s of CPU; %5d edges\n", target, inputs, cpu, edges }' "$folder"/{log,time}
done
