"""Flat, versioned events with parent ids."""
