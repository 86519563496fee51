"""`whyidle compare`: says from the reports on two sets of runs whether a change helped."""
