#!/bin/bash
# Searches for protocol bugs, with the seeds divided among the tasks of an array. A task that finds one fails, and
# leaves the shrunk scenario in explore-JOB/.
#SBATCH --job-name=apiary-explore
#SBATCH --array=0-15
#SBATCH --cpus-per-task=8
#SBATCH --time=60
set -euo pipefail

folder=explore-$SLURM_ARRAY_JOB_ID
mkdir -p "$folder"
sim explore --for 50min --output "$folder" "$@"
