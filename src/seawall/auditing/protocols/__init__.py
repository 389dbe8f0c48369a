"""The sets of attacks that an audit can run: ours, AutoAttack's and the papers'."""
