"""Named ways to train, and the jobs that combine training, audits and reports."""
