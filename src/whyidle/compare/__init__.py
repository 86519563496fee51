"""From the reports on two sets of runs to whether a change helped."""
