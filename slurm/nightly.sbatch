#!/usr/bin/env bash
# Import, train, check against the rules, refit, recommend, and publish the table.
#
#   sbatch slurm/nightly.sbatch work top.parquet orders='exports/*.csv' bundle_item=catalogue.csv
#
# The arguments are a working folder, the table to replace, and the settings of `bundlerec import`.
#
# TRAIN_SETTINGS, RECOMMEND_SETTINGS   more words for those verbs, such as "k=10 unavailable=@gone.txt"
# PUBLISH=complete                     publish each customer's next order, as a shop with no bundles must
# WARM_START=true                      start from the last good night's run, where that can be done
# MAX_DROP=0.2                         the share by which the data or the table may shrink in one night
#
# If any step fails the job exits non-zero, and the table stays as it was.
#SBATCH --job-name=bundlerec-nightly
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --dependency=singleton
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
source "${BUNDLEREC_HOME:-$SLURM_SUBMIT_DIR}/slurm/job.sh"

work=${1:?give a working folder} table=${2:?give the table to publish}
night=$work/job-$SLURM_JOB_ID  # a requeued job keeps its number, and so finds its work
read -ra training <<<"${TRAIN_SETTINGS:-}"
read -ra recommending <<<"${RECOMMEND_SETTINGS:-}"
limit=max_drop=${MAX_DROP:-0.2} last_good=
[[ ! -e $work/latest/run/model ]] || last_good=$(realpath "$work/latest")/run
placement=()
for word in "${training[@]}"; do
    [[ $word != @(device=|parallel.|checkpoint_seconds=|progress=)* ]] || placement+=("$word")
done

mkdir -p "$work"  # so that an import works there, where the next one clears up after it if it is killed
[[ -d $night/data ]] || on_this_node import "${@:3}" "out=$night/data"
training+=("data=$night/data" "out=$night/run")
if [[ ${WARM_START:-} != true || -z $last_good || -e $night/cold ]]; then
    on_nodes train "${training[@]}"
elif ! on_nodes train "${training[@]}" "warm_start=$last_good"; then
    # A run that was refused before it began, as when older history has moved the cuts, leaves no config.
    [[ ! -e $night/run/config.yaml ]]
    echo "training without the warm start" >&2
    touch "$night/cold"
    on_nodes train "${training[@]}"
fi
on_this_node check "run=$night/run" ${last_good:+"against=$last_good"} "$limit"
BUNDLEREC_CACHE=$night/cache on_nodes refit "${placement[@]}" "run=$night/run" "out=$night/refit"
# The table takes its name only once it is whole.
on_nodes "${PUBLISH:-recommend}" "${recommending[@]}" "run=$night/refit" "out=$table" "$limit"
ln -sfn "job-$SLURM_JOB_ID" "$work/latest"
rm -rf "$night/cache"
echo "published $table" >&2
