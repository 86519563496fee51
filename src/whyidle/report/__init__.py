"""Builds the Report, which is `final_summary.json`, from the facts and the engine's findings."""
