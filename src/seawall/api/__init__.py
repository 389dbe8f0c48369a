"""The public jobs, which combine models, data, training, audits and reports."""
