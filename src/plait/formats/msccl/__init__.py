"""MSCCL-IR XML: a file is parsed to a document, which is read as a schedule, and back."""
