#!/usr/bin/env bash
# Import, train, check against the rules, refit, recommend, and publish the table.
#
#   sbatch slurm/nightly.sbatch work top.parquet orders='exports/*.csv' bundle_item=catalogue.csv
#
# The arguments are a working folder, the table to replace, and the settings of `bundlerec import`.
#
# TRAIN_SETTINGS, RECOMMEND_SETTINGS   more words for those verbs, such as "k=10 unavailable=@gone.txt"
# WARM_START=true                      start from the last good night's run
#
# If any step fails the job exits non-zero, and the table stays as it was.
#SBATCH --job-name=bundlerec-nightly
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --dependency=singleton
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
source "${BUNDLEREC_HOME:-$SLURM_SUBMIT_DIR}/slurm/job.sh"

work=${1:?give a working folder} table=${2:?give the table to publish}
night=$work/job-$SLURM_JOB_ID  # a requeued job keeps its number, and so finds its work
read -ra training <<<"${TRAIN_SETTINGS:-}"
read -ra recommending <<<"${RECOMMEND_SETTINGS:-}"
if [[ ${WARM_START:-} == true && -e $work/latest ]]; then
    training+=("warm_start=$(realpath "$work/latest")/run")
fi
placement=()
for word in "${training[@]}"; do
    [[ $word != @(device=|parallel.|checkpoint_seconds=|progress=)* ]] || placement+=("$word")
done

[[ -d $night/data ]] || on_this_node import "${@:3}" "out=$night/data"
on_nodes train "${training[@]}" "data=$night/data" "out=$night/run"
on_this_node check "run=$night/run"
BUNDLEREC_CACHE=$night/cache on_nodes refit "${placement[@]}" "run=$night/run" "out=$night/refit"
# The table takes its name only once it is whole.
on_nodes recommend "${recommending[@]}" "run=$night/refit" "out=$table"
ln -sfn "job-$SLURM_JOB_ID" "$work/latest"
rm -rf "$night/cache"
echo "published $table" >&2
