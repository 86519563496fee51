"""`whyidle export`: a run in other tools' formats."""
