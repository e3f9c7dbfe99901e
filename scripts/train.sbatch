#!/usr/bin/env bash
#SBATCH --job-name=simple-rl
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@60
#
# Runs `simple-rl train` with this script's arguments, and comes back after preemption
# and after the time limit:
#
#   sbatch --time=4:00:00 scripts/train.sbatch --config pendulum --output-dir runs/pendulum
#   sbatch --array=0-4 scripts/train.sbatch --config pendulum --output-dir runs/pendulum
#   sbatch --nodes=4 scripts/train.sbatch --config pendulum --output-dir runs/pendulum
#
# Several nodes, or tasks, make one run together.
# In an array, the task's number is the seed, and its run goes to OUTPUT_DIR/seed-NUMBER.
# The program is $SIMPLE_RL, else .venv/bin/simple-rl, else the one on the PATH.
set -u

# --- what to run (`simple-rl sweep` writes its own version of this part)
program=${SIMPLE_RL:-$(command -v .venv/bin/simple-rl || echo simple-rl)}
command=("$program" train)
previous=
for argument; do
    if [[ -v SLURM_ARRAY_TASK_ID && ($previous == --output-dir || $argument == --output-dir=*) ]]; then
        argument+=/seed-$SLURM_ARRAY_TASK_ID
    fi
    command+=("$argument")
    previous=$argument
done
[[ -v SLURM_ARRAY_TASK_ID ]] && command+=(--seed "$SLURM_ARRAY_TASK_ID")
# --- how to run it

# The last task of an array shares its plain id with the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
echo "job $job, start $((${SLURM_RESTART_COUNT:-0} + 1)), on $HOSTNAME at $(date)"

# Only a step that srun started hears of preemption while there is still time to save.
# The shell has to outlive the signals, to decide what comes next.
step=
trap : TERM
trap 'kill -USR1 "$step"' USR1 USR2
nodes=${SLURM_JOB_NUM_NODES:-1}
tasks=${SLURM_NTASKS:-$nodes}
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-$((${SLURM_CPUS_ON_NODE:-1} / ((tasks + nodes - 1) / nodes)))}
srun --ntasks="$tasks" --kill-on-bad-exit=0 "${command[@]}" &
step=$!
until wait "$step"; code=$?; ! kill -0 "$step" 2>/dev/null; do :; done

# Slurm does not requeue a job that exits during its grace time, or one that times out.
# It does requeue a cancelled job if asked, so look first: that one is no longer RUNNING.
# 75 is "stopped and saved"; 138 and 143 are USR1 and TERM in Python's first moments.
# 137 is one killed task of several. It may lack memory, so that is given up on in time.
resumable='75|138|143'
((tasks > 1 && ${SLURM_RESTART_COUNT:-0} < 10)) && resumable+='|137'
state=$(scontrol show job "$job" | grep -E '^ +JobState=')
if [[ $code =~ ^($resumable)$ && $state == *JobState=RUNNING* ]] ||
    [[ $code != 0 && $state == *Reason=TimeLimit* ]]; then
    echo "job $job is not finished: requeueing it"
    scontrol requeue "$job"
fi
exit "$code"
