#!/bin/bash
# sbatch examples/trainer.sbatch train.py --num_train_epochs 3
#SBATCH --nodes 1 --ntasks-per-node 1 --cpus-per-task 2
#SBATCH --time 4:00:00 --signal USR1@300 --requeue --open-mode append

output="runs/$SLURM_JOB_ID"
last=$(ls -d "$output"/checkpoint-* 2>/dev/null | sort -V | tail -n 1)
srun slabwatch run --grace 5m --heartbeat-timeout auto --on-event examples/requeue.py -- \
    slabloader run "$@" --output_dir "$output" --enable_jit_checkpoint ${last:+--resume_from_checkpoint "$last"}
