"""Files and hub datasets to prompts."""
