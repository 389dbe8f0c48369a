"""Training one network so that its robustness can be proved."""
