"""Prints the summary's JSON Schema, which is made from its types."""

import json
import re

import msgspec

from whyidle.model.summary import SCHEMA_VERSION, Report
from whyidle.readers.upgrade import ADDED_FIELDS


def schema():
    made = msgspec.json.schema(Report)
    made["$defs"]["Report"]["properties"]["schema_version"] = {"const": SCHEMA_VERSION}
    for name, added in ADDED_FIELDS.items():  # Earlier releases' summaries fit the schema too.
        its = made["$defs"][name]
        its["required"] = [field for field in its["required"] if field not in added]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "whyidle's final_summary.json",
        "description": "Later releases may add fields. null means not measured. See summary.md.",
        **made,
    }


if __name__ == "__main__":
    text = json.dumps(schema(), indent=2)
    # A field is at depth 8, and takes one line.
    print(re.sub(r"\n {9,}|\n {8}(?=})", " ", text))
