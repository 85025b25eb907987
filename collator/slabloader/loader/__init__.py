"""The drop-in DataLoader. docs/how-it-works.md shows how its parts work together."""
