"""What the operating system offers: the native path, the signal gate, and limits on memory and CPUs."""
