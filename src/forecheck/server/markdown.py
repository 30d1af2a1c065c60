"""Parses Markdown for the page."""

from fastapi import APIRouter

markdown = APIRouter()
