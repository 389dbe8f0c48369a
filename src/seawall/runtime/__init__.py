"""What every other layer builds on: errors, devices, ranks, storage and progress."""
