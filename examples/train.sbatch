#!/bin/bash
# sbatch examples/train.sbatch examples/resumable_training.py runs/demo
#SBATCH --nodes 1 --ntasks-per-node 1 --cpus-per-task 2
#SBATCH --time 4:00:00 --signal USR1@300 --requeue --open-mode append

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    slabwatch run --restarts 5 --heartbeat-timeout auto --grace 5m \
    --log-dir "logs/$SLURM_JOB_ID" --on-event examples/requeue.py -- \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 2 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" "$@"
