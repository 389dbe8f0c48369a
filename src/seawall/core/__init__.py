"""What every other layer builds on: errors, threats, surfaces, devices and storage."""
