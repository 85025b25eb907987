"""The drop-in DataLoader. docs/architecture.md shows how its parts work together."""
