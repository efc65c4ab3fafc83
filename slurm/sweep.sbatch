#!/usr/bin/env bash
# Train one run for each line of a file of settings. Task N takes line N, and writes the folder RUNS/N.
#
#   sbatch --array=1-6 --gpus-per-node=1 slurm/sweep.sbatch sweep.txt runs/sweep data=youshu
#
# A line is words such as `model=pooled seed=1`. The arguments after RUNS go to every run whose line
# does not have their key.
#SBATCH --job-name=bundlerec-sweep
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
source "${BUNDLEREC_HOME:-$SLURM_SUBMIT_DIR}/slurm/job.sh"

file=${1:?give a file of settings} runs=${2:?give a folder for the runs}
line=${SLURM_ARRAY_TASK_ID:?submit with --array=1-N}
read -ra settings <<<"$(sed -n "${line}p" "$file" | tr -d '\r')"
if ((${#settings[@]} == 0)); then
    echo "$0: line $line of $file has no settings" >&2
    exit 2
fi
for word in "${@:3}"; do
    [[ " ${settings[*]}" == *" ${word%%=*}="* ]] || settings+=("$word")
done
on_nodes train "${settings[@]}" "out=$runs/$line"
