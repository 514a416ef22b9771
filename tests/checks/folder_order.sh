#!/usr/bin/env bash
# Prints every include and link that goes against the order of the folders in docs/architecture.md, and fails if there
# is one. Usage: folder_order.sh TREE LINKS, where each line of the file LINKS is a CMake target and one that it links.
set -euo pipefail

links=$(readlink -f "$2")
cd "$1"
# The page lists the folders in its first code block, each at the start of a line.
mapfile -t folders < <(awk '/^```/ { blocks++ } blocks == 1 && /^[a-z]+\/ / { sub("/.*", ""); print }' docs/architecture.md)

# Each line is a folder, another that it uses, and the evidence.
uses() {
    local path folder
    for path in */; do
        folder=${path%/}
        [[ $folder != build* ]] || continue
        grep --recursive --include '*.[ch]' --include '*.cu' --include '*.cpp' --line-number '^#\s*include "' "$folder" |
            grep --invert-match '^api/apiary_[a-z]*\.h:[0-9]*:#include "apiary.h"' | # as they lie once installed
            sed --regexp-extended 's,^(([^/]+)/[^:]*:[0-9]+):[^"]*"(([^/"]*)[^"]*)".*,\2 \4 \1 includes \3,' || true
    done
    sed --quiet --regexp-extended 's,^(apiary_([a-z]+)\S*) (apiary_([a-z]+)\S*)$,\2 \4 the target \1 links \3,p' "$links"
}

declare -A place
for i in "${!folders[@]}"; do
    place[${folders[i]}]=$i
done

status=0
fail() {
    printf '%s\n' "$1"
    status=1
}

for folder in "${folders[@]}"; do
    [[ $folder == tests ]] || grep --quiet "^apiary_$folder " "$links" || fail "there is no target apiary_$folder"
done
while read -r user used evidence; do
    if [[ $user == tests || $user == examples ]]; then
        continue
    elif [[ ! -v place[$user] || ! -v place[$used] ]]; then
        fail "$evidence, and docs/architecture.md does not list both folders"
    elif ((place[$used] > place[$user])); then
        fail "$evidence, but $used comes after $user"
    fi
done < <(uses)
exit "$status"
