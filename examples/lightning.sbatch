#!/bin/bash
# sbatch examples/lightning.sbatch train.py fit
#SBATCH --nodes 1 --ntasks-per-node 1 --cpus-per-task 2
#SBATCH --time 4:00:00 --signal USR2@300 --requeue --open-mode append

srun slabwatch run --warning-signal USR2 --grace 5m --heartbeat-timeout auto --on-event examples/requeue.py -- \
    slabloader run "$@" --ckpt_path last \
    --trainer.callbacks+=OnExceptionCheckpoint --trainer.callbacks.dirpath "runs/$SLURM_JOB_ID"
