"""What the user is told: errors that name their sample, bad samples, and statistics."""
