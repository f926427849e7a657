"""Write OpenDRIVE 1.7. ``writer.py`` calls the stages in order."""
