"""Saves a loader's progress, and resumes it. A resume repeats what the loader did, and checks the outcome."""
