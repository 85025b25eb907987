"""Memory that the processes of a machine share: `SharedCache`, `SharedList` and decoded pixels."""
