"""Where the audit spends its passes."""
