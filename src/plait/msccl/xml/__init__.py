"""MSCCL-IR XML: a file is parsed to a document, which is read as a schedule, and back."""

from plait.msccl.xml.checking import Report, check
from plait.msccl.xml.reading import load, name_or_schedule
from plait.msccl.xml.writing import to_xml

__all__ = ["Report", "check", "load", "name_or_schedule", "to_xml"]
