#!/usr/bin/env python3
"""For `slabwatch run --on-event`: queues a SLURM job again if it ended on the warning of its time limit."""

import json
import os
import subprocess
import sys

event = json.load(sys.stdin)
if event.get("after_warning") and event["state"] != "finished":
    sys.exit(subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]]))
